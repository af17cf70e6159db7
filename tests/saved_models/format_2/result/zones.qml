<qgis version="3.22">
  <pipe>
    <rasterrenderer type="paletted" band="1" opacity="1">
      <colorPalette>
        <paletteEntry value="1" label="1 very low" color="#fffbd6" alpha="255" />
        <paletteEntry value="2" label="2 low" color="#fbd976" alpha="255" />
        <paletteEntry value="3" label="3 moderate" color="#f59d45" alpha="255" />
        <paletteEntry value="4" label="4 high" color="#d9482b" alpha="255" />
        <paletteEntry value="5" label="5 very high" color="#7d1035" alpha="255" />
      </colorPalette>
    </rasterrenderer>
  </pipe>
</qgis>