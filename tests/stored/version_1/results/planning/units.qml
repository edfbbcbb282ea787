<qgis version="3.22" styleCategories="Symbology">
  <renderer-v2 type="RuleRenderer" symbollevels="1">
    <rules key="rules">
      <rule key="0" symbol="0" filter="&quot;richness&quot; &gt;= 0 AND &quot;richness&quot; &lt; 0.18" label="richness 0 to 0.18" />
      <rule key="1" symbol="1" filter="&quot;richness&quot; &gt;= 0.18 AND &quot;richness&quot; &lt; 0.36" label="richness 0.18 to 0.36" />
      <rule key="2" symbol="2" filter="&quot;richness&quot; &gt;= 0.36 AND &quot;richness&quot; &lt; 0.54" label="richness 0.36 to 0.54" />
      <rule key="3" symbol="3" filter="&quot;richness&quot; &gt;= 0.54 AND &quot;richness&quot; &lt; 0.72" label="richness 0.54 to 0.72" />
      <rule key="4" symbol="4" filter="&quot;richness&quot; &gt;= 0.72" label="richness 0.72 to 0.9" />
    </rules>
    <symbols>
      <symbol type="fill" name="0" alpha="1">
        <layer class="SimpleFill" pass="0" enabled="1">
          <Option type="Map">
            <Option type="QString" name="color" value="68,1,84,255" />
            <Option type="QString" name="outline_style" value="no" />
            <Option type="QString" name="style" value="solid" />
          </Option>
        </layer>
      </symbol>
      <symbol type="fill" name="1" alpha="1">
        <layer class="SimpleFill" pass="1" enabled="1">
          <Option type="Map">
            <Option type="QString" name="color" value="59,82,139,255" />
            <Option type="QString" name="outline_style" value="no" />
            <Option type="QString" name="style" value="solid" />
          </Option>
        </layer>
      </symbol>
      <symbol type="fill" name="2" alpha="1">
        <layer class="SimpleFill" pass="2" enabled="1">
          <Option type="Map">
            <Option type="QString" name="color" value="33,145,140,255" />
            <Option type="QString" name="outline_style" value="no" />
            <Option type="QString" name="style" value="solid" />
          </Option>
        </layer>
      </symbol>
      <symbol type="fill" name="3" alpha="1">
        <layer class="SimpleFill" pass="3" enabled="1">
          <Option type="Map">
            <Option type="QString" name="color" value="94,201,98,255" />
            <Option type="QString" name="outline_style" value="no" />
            <Option type="QString" name="style" value="solid" />
          </Option>
        </layer>
      </symbol>
      <symbol type="fill" name="4" alpha="1">
        <layer class="SimpleFill" pass="4" enabled="1">
          <Option type="Map">
            <Option type="QString" name="color" value="253,231,37,255" />
            <Option type="QString" name="outline_style" value="no" />
            <Option type="QString" name="style" value="solid" />
          </Option>
        </layer>
      </symbol>
    </symbols>
  </renderer-v2>
</qgis>