<qgis version="3.22" styleCategories="Symbology">
  <pipe>
    <rasterrenderer type="singlebandpseudocolor" band="1" opacity="1" alphaBand="-1" classificationMin="0.0" classificationMax="0.081">
      <rastershader>
        <colorrampshader colorRampType="INTERPOLATED" clip="0" minimumValue="0.0" maximumValue="0.081">
          <item value="0.0" label="0" color="#000004" alpha="255" />
          <item value="0.02025" label="0.02025" color="#51127c" alpha="255" />
          <item value="0.0405" label="0.0405" color="#b73779" alpha="255" />
          <item value="0.06075" label="0.06075" color="#fc8961" alpha="255" />
          <item value="0.081" label="0.081" color="#fcfdbf" alpha="255" />
        </colorrampshader>
      </rastershader>
    </rasterrenderer>
  </pipe>
</qgis>