<qgis version="3.22">
  <pipe>
    <rasterrenderer classificationMin="0" classificationMax="1" type="singlebandpseudocolor" band="1" opacity="1">
      <rastershader>
        <colorrampshader colorRampType="INTERPOLATED" minimumValue="0" maximumValue="1">
          <item value="0" label="0" color="#fffbd6" alpha="255" />
          <item value="0.25" label="0.25: a third of average" color="#fbd976" alpha="255" />
          <item value="0.5" label="0.5: average" color="#f59d45" alpha="255" />
          <item value="0.75" label="0.75: three times average" color="#d9482b" alpha="255" />
          <item value="1" label="1" color="#7d1035" alpha="255" />
          <rampLegendSettings useContinuousLegend="0" />
        </colorrampshader>
      </rastershader>
    </rasterrenderer>
  </pipe>
</qgis>