<qgis version="3.22" styleCategories="Symbology">
  <renderer-v2 type="RuleRenderer" symbollevels="1">
    <rules key="rules">
      <rule key="0" symbol="0" filter="&quot;class&quot; = 'loss'" label="loss" />
      <rule key="1" symbol="1" filter="&quot;class&quot; = 'gain'" label="gain" />
      <rule key="2" symbol="2" filter="&quot;class&quot; = 'stable'" label="stable" />
    </rules>
    <symbols>
      <symbol type="fill" name="0" alpha="1">
        <layer class="SimpleFill" pass="0" enabled="1">
          <Option type="Map">
            <Option type="QString" name="color" value="213,94,0,255" />
            <Option type="QString" name="outline_style" value="no" />
            <Option type="QString" name="style" value="solid" />
          </Option>
        </layer>
      </symbol>
      <symbol type="fill" name="1" alpha="1">
        <layer class="SimpleFill" pass="1" enabled="1">
          <Option type="Map">
            <Option type="QString" name="color" value="86,180,233,255" />
            <Option type="QString" name="outline_style" value="no" />
            <Option type="QString" name="style" value="solid" />
          </Option>
        </layer>
      </symbol>
      <symbol type="fill" name="2" alpha="1">
        <layer class="SimpleFill" pass="2" enabled="1">
          <Option type="Map">
            <Option type="QString" name="color" value="0,102,74,255" />
            <Option type="QString" name="outline_style" value="no" />
            <Option type="QString" name="style" value="solid" />
          </Option>
        </layer>
      </symbol>
    </symbols>
  </renderer-v2>
</qgis>