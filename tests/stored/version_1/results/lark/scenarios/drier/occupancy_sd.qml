<qgis version="3.22" styleCategories="Symbology">
  <pipe>
    <rasterrenderer type="singlebandpseudocolor" band="1" opacity="1" alphaBand="-1" classificationMin="0.0" classificationMax="0.2">
      <rastershader>
        <colorrampshader colorRampType="INTERPOLATED" clip="0" minimumValue="0.0" maximumValue="0.2">
          <item value="0.0" label="0" color="#000004" alpha="255" />
          <item value="0.05" label="0.05" color="#51127c" alpha="255" />
          <item value="0.1" label="0.1" color="#b73779" alpha="255" />
          <item value="0.15000000000000002" label="0.15" color="#fc8961" alpha="255" />
          <item value="0.2" label="0.2" color="#fcfdbf" alpha="255" />
        </colorrampshader>
      </rastershader>
    </rasterrenderer>
  </pipe>
</qgis>