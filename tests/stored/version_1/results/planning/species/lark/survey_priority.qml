<qgis version="3.22" styleCategories="Symbology">
  <pipe>
    <rasterrenderer type="singlebandpseudocolor" band="1" opacity="1" alphaBand="-1" classificationMin="0.0" classificationMax="0.54">
      <rastershader>
        <colorrampshader colorRampType="INTERPOLATED" clip="0" minimumValue="0.0" maximumValue="0.54">
          <item value="0.0" label="0" color="#000004" alpha="255" />
          <item value="0.135" label="0.135" color="#51127c" alpha="255" />
          <item value="0.27" label="0.27" color="#b73779" alpha="255" />
          <item value="0.405" label="0.405" color="#fc8961" alpha="255" />
          <item value="0.54" label="0.54" color="#fcfdbf" alpha="255" />
        </colorrampshader>
      </rastershader>
    </rasterrenderer>
  </pipe>
</qgis>