<qgis version="3.22">
  <pipe>
    <rasterrenderer type="paletted" band="1" opacity="1">
      <colorPalette>
        <paletteEntry value="0" label="unassessed" color="#7b3fb0" alpha="150" />
      </colorPalette>
    </rasterrenderer>
  </pipe>
</qgis>