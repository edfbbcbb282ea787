<qgis version="3.22" styleCategories="Symbology">
  <renderer-v2 type="RuleRenderer" symbollevels="1">
    <rules key="rules">
      <rule key="0" symbol="0" filter="&quot;lark&quot; = 0" label="lark: not detected" />
      <rule key="1" symbol="1" filter="&quot;lark&quot; &gt; 0" label="lark: detected" />
    </rules>
    <symbols>
      <symbol type="marker" name="0" alpha="1">
        <layer class="SimpleMarker" pass="0" enabled="1">
          <Option type="Map">
            <Option type="QString" name="color" value="140,140,140,255" />
            <Option type="QString" name="outline_style" value="no" />
            <Option type="QString" name="name" value="circle" />
            <Option type="QString" name="size" value="1.1" />
          </Option>
        </layer>
      </symbol>
      <symbol type="marker" name="1" alpha="1">
        <layer class="SimpleMarker" pass="1" enabled="1">
          <Option type="Map">
            <Option type="QString" name="color" value="213,94,0,255" />
            <Option type="QString" name="outline_style" value="no" />
            <Option type="QString" name="name" value="circle" />
            <Option type="QString" name="size" value="1.8" />
          </Option>
        </layer>
      </symbol>
    </symbols>
  </renderer-v2>
</qgis>