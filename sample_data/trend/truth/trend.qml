<qgis version="3.22" styleCategories="Symbology">
  <pipe>
    <rasterrenderer type="singlebandpseudocolor" band="1" opacity="1" alphaBand="-1" classificationMin="-0.5" classificationMax="0.5">
      <rastershader>
        <colorrampshader colorRampType="INTERPOLATED" clip="0" minimumValue="-0.5" maximumValue="0.5">
          <item value="-0.5" label="-0.5" color="#b2182b" alpha="255" />
          <item value="-0.25" label="-0.25" color="#ef8a62" alpha="255" />
          <item value="0.0" label="0" color="#f7f7f7" alpha="255" />
          <item value="0.25" label="0.25" color="#67a9cf" alpha="255" />
          <item value="0.5" label="0.5" color="#2166ac" alpha="255" />
        </colorrampshader>
      </rastershader>
    </rasterrenderer>
  </pipe>
</qgis>