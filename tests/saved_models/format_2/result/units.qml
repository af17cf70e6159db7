<qgis version="3.22">
  <renderer-v2 type="categorizedSymbol" attr="zone">
    <categories>
      <category value="1" label="1 very low" symbol="1" render="true" />
      <category value="2" label="2 low" symbol="2" render="true" />
      <category value="3" label="3 moderate" symbol="3" render="true" />
      <category value="4" label="4 high" symbol="4" render="true" />
      <category value="5" label="5 very high" symbol="5" render="true" />
      <category value="0" label="not mapped" symbol="0" render="true" />
    </categories>
    <symbols>
      <symbol type="fill" name="1">
        <layer class="SimpleFill">
          <Option type="Map">
            <Option type="QString" name="color" value="#fffbd6" />
            <Option type="QString" name="outline_color" value="#555555" />
            <Option type="QString" name="outline_width" value="0.1" />
          </Option>
        </layer>
      </symbol>
      <symbol type="fill" name="2">
        <layer class="SimpleFill">
          <Option type="Map">
            <Option type="QString" name="color" value="#fbd976" />
            <Option type="QString" name="outline_color" value="#555555" />
            <Option type="QString" name="outline_width" value="0.1" />
          </Option>
        </layer>
      </symbol>
      <symbol type="fill" name="3">
        <layer class="SimpleFill">
          <Option type="Map">
            <Option type="QString" name="color" value="#f59d45" />
            <Option type="QString" name="outline_color" value="#555555" />
            <Option type="QString" name="outline_width" value="0.1" />
          </Option>
        </layer>
      </symbol>
      <symbol type="fill" name="4">
        <layer class="SimpleFill">
          <Option type="Map">
            <Option type="QString" name="color" value="#d9482b" />
            <Option type="QString" name="outline_color" value="#555555" />
            <Option type="QString" name="outline_width" value="0.1" />
          </Option>
        </layer>
      </symbol>
      <symbol type="fill" name="5">
        <layer class="SimpleFill">
          <Option type="Map">
            <Option type="QString" name="color" value="#7d1035" />
            <Option type="QString" name="outline_color" value="#555555" />
            <Option type="QString" name="outline_width" value="0.1" />
          </Option>
        </layer>
      </symbol>
      <symbol type="fill" name="0">
        <layer class="SimpleFill">
          <Option type="Map">
            <Option type="QString" name="color" value="0,0,0,0" />
            <Option type="QString" name="outline_color" value="#555555" />
            <Option type="QString" name="outline_width" value="0.1" />
          </Option>
        </layer>
      </symbol>
    </symbols>
  </renderer-v2>
</qgis>