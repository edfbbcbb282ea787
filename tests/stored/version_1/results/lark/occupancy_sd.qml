<qgis version="3.22" styleCategories="Symbology">
  <pipe>
    <rasterrenderer type="singlebandpseudocolor" band="1" opacity="1" alphaBand="-1" classificationMin="0.0" classificationMax="0.09">
      <rastershader>
        <colorrampshader colorRampType="INTERPOLATED" clip="0" minimumValue="0.0" maximumValue="0.09">
          <item value="0.0" label="0" color="#000004" alpha="255" />
          <item value="0.0225" label="0.0225" color="#51127c" alpha="255" />
          <item value="0.045" label="0.045" color="#b73779" alpha="255" />
          <item value="0.0675" label="0.0675" color="#fc8961" alpha="255" />
          <item value="0.09" label="0.09" color="#fcfdbf" alpha="255" />
        </colorrampshader>
      </rastershader>
    </rasterrenderer>
  </pipe>
</qgis>