<graphs version="1">
  <graph id="0" pattern="4" crossnic="0" nchannels="2" speedintra="24" speedinter="24" latencyinter="0" typeintra="NVL" typeinter="PIX" samechannels="0">
    <channel>
      <net dev="0"/>
      <gpu dev="1"/>
      <gpu dev="3"/>
      <gpu dev="2"/>
      <gpu dev="0"/>
      <net dev="0"/>
    </channel>
    <channel>
      <net dev="1"/>
      <gpu dev="3"/>
      <gpu dev="1"/>
      <gpu dev="0"/>
      <gpu dev="2"/>
      <net dev="1"/>
    </channel>
  </graph>
  <graph id="1" pattern="3" crossnic="0" nchannels="2" speedintra="24" speedinter="24" latencyinter="0" typeintra="NVL" typeinter="SYS" samechannels="0">
    <channel>
      <net dev="0"/>
      <gpu dev="3"/>
      <gpu dev="2"/>
      <gpu dev="1"/>
      <gpu dev="0"/>
      <net dev="0"/>
    </channel>
    <channel>
      <net dev="1"/>
      <gpu dev="3"/>
      <gpu dev="1"/>
      <gpu dev="0"/>
      <gpu dev="2"/>
      <net dev="1"/>
    </channel>
  </graph>
</graphs>
