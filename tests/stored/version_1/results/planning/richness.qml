<qgis version="3.22" styleCategories="Symbology">
  <pipe>
    <rasterrenderer type="singlebandpseudocolor" band="1" opacity="1" alphaBand="-1" classificationMin="0.0" classificationMax="0.95">
      <rastershader>
        <colorrampshader colorRampType="INTERPOLATED" clip="0" minimumValue="0.0" maximumValue="0.95">
          <item value="0.0" label="0" color="#440154" alpha="255" />
          <item value="0.2375" label="0.2375" color="#3b528b" alpha="255" />
          <item value="0.475" label="0.475" color="#21918c" alpha="255" />
          <item value="0.7124999999999999" label="0.7125" color="#5ec962" alpha="255" />
          <item value="0.95" label="0.95" color="#fde725" alpha="255" />
        </colorrampshader>
      </rastershader>
    </rasterrenderer>
  </pipe>
</qgis>