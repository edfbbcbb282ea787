<qgis version="3.22" styleCategories="Symbology">
  <pipe>
    <rasterrenderer type="singlebandpseudocolor" band="1" opacity="1" alphaBand="-1" classificationMin="300.2451171875" classificationMax="840.9805908203125">
      <rastershader>
        <colorrampshader colorRampType="INTERPOLATED" clip="0" minimumValue="300.2451171875" maximumValue="840.9805908203125">
          <item value="300.2451171875" label="300.2" color="#440154" alpha="255" />
          <item value="435.4289855957031" label="435.4" color="#3b528b" alpha="255" />
          <item value="570.6128540039062" label="570.6" color="#21918c" alpha="255" />
          <item value="705.7967224121094" label="705.8" color="#5ec962" alpha="255" />
          <item value="840.9805908203125" label="841" color="#fde725" alpha="255" />
        </colorrampshader>
      </rastershader>
    </rasterrenderer>
  </pipe>
</qgis>