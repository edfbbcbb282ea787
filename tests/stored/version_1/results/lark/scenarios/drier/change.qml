<qgis version="3.22" styleCategories="Symbology">
  <pipe>
    <rasterrenderer type="singlebandpseudocolor" band="1" opacity="1" alphaBand="-1" classificationMin="-0.2" classificationMax="0.2">
      <rastershader>
        <colorrampshader colorRampType="INTERPOLATED" clip="0" minimumValue="-0.2" maximumValue="0.2">
          <item value="-0.2" label="-0.2" color="#b2182b" alpha="255" />
          <item value="-0.1" label="-0.1" color="#ef8a62" alpha="255" />
          <item value="0.0" label="0" color="#f7f7f7" alpha="255" />
          <item value="0.10000000000000003" label="0.1" color="#67a9cf" alpha="255" />
          <item value="0.2" label="0.2" color="#2166ac" alpha="255" />
        </colorrampshader>
      </rastershader>
    </rasterrenderer>
  </pipe>
</qgis>