<qgis version="3.22" styleCategories="Symbology">
  <pipe>
    <rasterrenderer type="singlebandpseudocolor" band="1" opacity="1" alphaBand="-1" classificationMin="0.0" classificationMax="9.0">
      <rastershader>
        <colorrampshader colorRampType="INTERPOLATED" clip="0" minimumValue="0.0" maximumValue="9.0">
          <item value="0.0" label="0" color="#000004" alpha="255" />
          <item value="2.25" label="2.25" color="#51127c" alpha="255" />
          <item value="4.5" label="4.5" color="#b73779" alpha="255" />
          <item value="6.75" label="6.75" color="#fc8961" alpha="255" />
          <item value="9.0" label="9" color="#fcfdbf" alpha="255" />
        </colorrampshader>
      </rastershader>
    </rasterrenderer>
  </pipe>
</qgis>