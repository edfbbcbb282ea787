<qgis version="3.22" styleCategories="Symbology">
  <pipe>
    <rasterrenderer type="singlebandpseudocolor" band="1" opacity="1" alphaBand="-1" classificationMin="-100.0" classificationMax="100.0">
      <rastershader>
        <colorrampshader colorRampType="INTERPOLATED" clip="0" minimumValue="-100.0" maximumValue="100.0">
          <item value="-100.0" label="-100" color="#b2182b" alpha="255" />
          <item value="-50.0" label="-50" color="#ef8a62" alpha="255" />
          <item value="0.0" label="0" color="#f7f7f7" alpha="255" />
          <item value="50.0" label="50" color="#67a9cf" alpha="255" />
          <item value="100.0" label="100" color="#2166ac" alpha="255" />
        </colorrampshader>
      </rastershader>
    </rasterrenderer>
  </pipe>
</qgis>