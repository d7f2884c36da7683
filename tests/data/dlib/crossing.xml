<net>
<layer idx='0' type='loss'>
<loss_binary_log/></layer>
<layer idx='1' type='comp'>
<fc num_outputs='1' learning_rate_mult='1' weight_decay_mult='1' bias_learning_rate_mult='1' bias_weight_decay_mult='0' use_bias='true'>
>
-0.32310015 
-0.0742629692 
-0.0403688923 
0.203580499 
-0.0978021175 
-0.0398125499 
-0.00219236268 
0.477145135 
-0.0145997973 
-0.161485478 
0.181554601 
-0.299000204 
0.224210814 
-0.449154884 
0.0285696127 
-0.151684254 
-0.126678333 
0.335585266 
-0.326891959 
-0.0448691547 
0.362497389 
0.00886324514 
-0.346949309 
0.00901155174 
-0.224302649 
0.0160217211 
0.384368598 
0.0418985784 
0.199366406 
0.0503101051 
0.189551502 
-0.132316217 
-0.146949828 
-0.0744175613 
0.0975352153 
-0.0851383731 
0.105102934 
-0.0676716343 
-0.178002536 
 0.34011963 
-0.173514679 
-0.0179125872 
-0.17892167 
-0.0223371927 
0.0633511692 
0.0527626872 
0.196202993 
 0.38702172 
-0.0632917285 
 0.30185321 
0.116158195 
-0.452812135 
-0.0384522155 
0.073998265 
 0.28815788 
-0.265723795 
0.0409082659 
-0.269784629 
-0.340262562 
-0.403382659 
-0.346836507 
-0.472527862 
-0.42930159 
-0.231742099 
-0.00732882321 
 0.10035675 
0.347110003 
-0.17198348 
0.00871677883 
0.191474527 
0.162083745 
-0.395921826 
0.115524657 
-0.362339944 
0.199003607 
-0.274943292 
 0.05196511 
-0.102581598 
0.199466974 
-0.183598787 
-0.14579089 
0.0117296996 
-0.0657064393 
-0.25914222 
0.420733064 
0.0854178667 
0.0589746609 
-0.229521275 
-0.21397379 
-0.11906939 
-0.130449459 
-0.0316167995 
-0.311315894 
-0.136707842 
-0.432406992 
-0.0121412175 
0.140208855 
</fc>
</layer>
<layer idx='2' type='comp'>
<avg_pool nr='3' nc='3' stride_y='2' stride_x='1' padding_y='1' padding_x='1'/>
</layer>
<layer idx='3' type='comp'>
<add_prev tag='2'/>
</layer>
<layer idx='4' type='comp'>
<add_prev tag='1'/>
</layer>
<layer idx='5' type='comp'>
<htan/>
</layer>
<layer idx='6' type='comp'>
<con num_filters='2' nr='1' nc='1' stride_y='1' stride_x='1' padding_y='0' padding_x='0' learning_rate_mult='1' weight_decay_mult='1' bias_learning_rate_mult='1' bias_weight_decay_mult='0' use_bias='true'>
0.845655441 
-0.910185337 
-0.970030963 
-0.790043592 
0.219626069 
-0.220325455 
</con></layer>
<layer idx='7' type='tag' id='2'/>
<layer idx='8' type='comp'>
<htan/>
</layer>
<layer idx='9' type='comp'>
<con num_filters='2' nr='1' nc='1' stride_y='1' stride_x='1' padding_y='0' padding_x='0' learning_rate_mult='1' weight_decay_mult='1' bias_learning_rate_mult='1' bias_weight_decay_mult='0' use_bias='true'>
-0.817513466 
-0.358124256 
-0.927945256 
-0.510812402 
0.709554493 
0.155957475 
-0.501579225 
-0.816652536 
0.229821861 
-0.205595732 
</con></layer>
<layer idx='10' type='tag' id='1'/>
<layer idx='11' type='comp'>
<concat tags='1,3'/>
</layer>
<layer idx='12' type='tag' id='3'/>
<layer idx='13' type='comp'>
<htan/>
</layer>
<layer idx='14' type='comp'>
<con num_filters='2' nr='1' nc='1' stride_y='1' stride_x='1' padding_y='0' padding_x='0' learning_rate_mult='1' weight_decay_mult='1' bias_learning_rate_mult='1' bias_weight_decay_mult='0' use_bias='true'>
0.630878866 
0.306241959 
-0.028505804 
0.707779408 
0.393668026 
-0.545252919 
0.213861972 
-0.70396477 
0.24693729 
0.239664853 
</con></layer>
<layer idx='15' type='comp'>
<concat tags='1,2'/>
</layer>
<layer idx='16' type='tag' id='2'/>
<layer idx='17' type='comp'>
<htan/>
</layer>
<layer idx='18' type='comp'>
<con num_filters='2' nr='1' nc='1' stride_y='1' stride_x='1' padding_y='0' padding_x='0' learning_rate_mult='1' weight_decay_mult='1' bias_learning_rate_mult='1' bias_weight_decay_mult='0' use_bias='true'>
0.656578004 
-0.0960770175 
-0.0822720081 
0.876805127 
-0.115754023 
-0.24994354 
</con></layer>
<layer idx='19' type='tag' id='1'/>
<layer idx='20' type='comp'>
<htan/>
</layer>
<layer idx='21' type='comp'>
<con num_filters='2' nr='1' nc='1' stride_y='1' stride_x='1' padding_y='0' padding_x='0' learning_rate_mult='1' weight_decay_mult='1' bias_learning_rate_mult='1' bias_weight_decay_mult='0' use_bias='true'>
-1.20317829 
1.10180438 
0.0808221325 
-0.249873191 
</con></layer>
<layer idx='22' type='input'>
<input/></layer>
</net>
