<qgis version="3.22" styleCategories="Symbology">
  <pipe>
    <rasterrenderer type="paletted" band="1">
      <colorPalette>
        <paletteEntry value="0" label="absent" color="#eeeeee" alpha="255" />
        <paletteEntry value="1" label="loss" color="#d55e00" alpha="255" />
        <paletteEntry value="2" label="gain" color="#56b4e9" alpha="255" />
        <paletteEntry value="3" label="stable" color="#00664a" alpha="255" />
      </colorPalette>
    </rasterrenderer>
  </pipe>
</qgis>