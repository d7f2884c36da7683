<net>
<layer idx='0' type='loss'>
<loss_mean_squared_per_pixel/>
</layer>
<layer idx='1' type='comp'>
<reshape_to k='1' nr='6' nc='8' mode='pure_reshape'/>
</layer>
<layer idx='2' type='comp'>
<softmax mode='plane_wise'/>
</layer>
<layer idx='3' type='comp'>
<linear num_outputs='8' bias='true' learning_rate_mult='1'>
0.394913256 0.463631898 0.556123734 -0.247347012 -0.352524817 0.176761165 0.481691718 0.689296067 
-0.755245388 -0.197462782 -0.269560069 0.258289695 -0.265841305 -0.113243833 0.417794913 -0.620718777 
-0.211700618 0.210825711 -0.477744281 -0.168456987 0.196230769 -0.181341901 -0.541068375 -0.341102302 
-0.395674556 0.195634618 0.568599701 -0.0849005133 -0.279999644 0.570789814 0.351017892 -0.301700443 
-0.0175807383 -0.858488798 -0.2177836 -0.445111781 0.338865995 0.143495992 0.388975322 -0.0491599552 
-0.188114226 0.0564817637 0.048685696 -0.101913862 0.107337922 -0.0661199838 -0.0270582847 0.158082232 
</linear>
</layer>
<layer idx='4' type='comp'>
<transpose />
</layer>
<layer idx='5' type='comp'>
<slice offset_k='1' offset_nr='2' offset_nr='0' k='2' nr='5' nc='3'/>
</layer>
<layer idx='6' type='comp'>
<rms_norm eps='1e-05' learning_rate_mult='1' weight_decay_mult='0' bias_learning_rate_mult='1' bias_weight_decay_mult='1'>
0.751514554 
1.16197348 
1.11350989 
</rms_norm>
</layer>
<layer idx='7' type='comp'>
<layer_norm eps='1e-05' learning_rate_mult='1' weight_decay_mult='0' bias_learning_rate_mult='1' bias_weight_decay_mult='1'>
0.759503126 
0.930449545 
1.22090769 
0.194668427 
-0.0182171576 
-0.185896188 
</layer_norm>
</layer>
<layer idx='8' type='comp'>
<relu/>
</layer>
<layer idx='9' type='comp'>
<con num_filters='3' nr='3' nc='3' stride_y='1' stride_x='1' padding_y='1' padding_x='1' learning_rate_mult='1' weight_decay_mult='1' bias_learning_rate_mult='1' bias_weight_decay_mult='0' use_bias='true' use_relu='false'>
-0.482341707 
-0.178158447 
0.020607084 
-0.189199314 
0.11782331 
0.286084741 
0.102982916 
-0.548131227 
-0.305909187 
0.507871509 
-0.654507697 
-0.761679113 
0.477541387 
0.0686849207 
-0.0143186683 
0.846708536 
0.310349196 
0.0859255716 
-0.456961483 
-0.111210048 
-0.3358877 
0.0607437156 
0.223852098 
0.504557729 
0.558321118 
-0.277013004 
-0.738295972 
0.172625884 
0.226181909 
0.0204950161 
</con>
</layer>
<layer idx='10' type='input'>
<input/>
</layer>
</net>
