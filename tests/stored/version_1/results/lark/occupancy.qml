<qgis version="3.22" styleCategories="Symbology">
  <pipe>
    <rasterrenderer type="singlebandpseudocolor" band="1" opacity="1" alphaBand="-1" classificationMin="0.0" classificationMax="1.0">
      <rastershader>
        <colorrampshader colorRampType="INTERPOLATED" clip="0" minimumValue="0.0" maximumValue="1.0">
          <item value="0.0" label="0" color="#440154" alpha="255" />
          <item value="0.25" label="0.25" color="#3b528b" alpha="255" />
          <item value="0.5" label="0.5" color="#21918c" alpha="255" />
          <item value="0.75" label="0.75" color="#5ec962" alpha="255" />
          <item value="1.0" label="1" color="#fde725" alpha="255" />
        </colorrampshader>
      </rastershader>
    </rasterrenderer>
  </pipe>
</qgis>