<qgis version="3.22" styleCategories="Symbology">
  <renderer-v2 type="RuleRenderer" symbollevels="1">
    <rules key="rules">
      <rule key="0" symbol="0" filter="&quot;class&quot; = 'possible'" label="possible" />
      <rule key="1" symbol="1" filter="&quot;class&quot; = 'likely'" label="likely" />
      <rule key="2" symbol="2" filter="&quot;class&quot; = 'core'" label="core" />
    </rules>
    <symbols>
      <symbol type="fill" name="0" alpha="1">
        <layer class="SimpleFill" pass="0" enabled="1">
          <Option type="Map">
            <Option type="QString" name="color" value="199,233,192,255" />
            <Option type="QString" name="outline_style" value="no" />
            <Option type="QString" name="style" value="solid" />
          </Option>
        </layer>
      </symbol>
      <symbol type="fill" name="1" alpha="1">
        <layer class="SimpleFill" pass="1" enabled="1">
          <Option type="Map">
            <Option type="QString" name="color" value="65,171,93,255" />
            <Option type="QString" name="outline_style" value="no" />
            <Option type="QString" name="style" value="solid" />
          </Option>
        </layer>
      </symbol>
      <symbol type="fill" name="2" alpha="1">
        <layer class="SimpleFill" pass="2" enabled="1">
          <Option type="Map">
            <Option type="QString" name="color" value="0,68,27,255" />
            <Option type="QString" name="outline_style" value="no" />
            <Option type="QString" name="style" value="solid" />
          </Option>
        </layer>
      </symbol>
    </symbols>
  </renderer-v2>
</qgis>