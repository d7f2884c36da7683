<net>
<layer idx='0' type='loss'>
<loss_multiclass_log/></layer>
<layer idx='1' type='comp'>
<fc num_outputs='3' learning_rate_mult='1' weight_decay_mult='1' bias_learning_rate_mult='1' bias_weight_decay_mult='0' use_bias='true'>
>
-0.669612944 -0.15903838 0.276962429 
1.05750453 0.798719704 -0.200911954 
0.261639267 0.691900849 0.674193919 
0.06662862 0.98810792 -0.686114252 
0.211743325 -0.203494906 0.159457028 
</fc>
</layer>
<layer idx='2' type='comp'>
<bn_fc eps='0.0001' running_stats_window_size='100' learning_rate_mult='1' weight_decay_mult='0' bias_learning_rate_mult='1' bias_weight_decay_mult='1'>
0.942426562 
0.8964836 
1.23994458 
0.821344137 
-0.111705504 
0.234696329 
0.106531963 
-0.186508939 
</bn_fc>
</layer>
<layer idx='3' type='comp'>
<fc_no_bias num_outputs='4' learning_rate_mult='1' weight_decay_mult='1'>
-0.364780694 0.837140143 -0.275358617 0.285219967 
0.801917434 -0.50788343 -0.373160034 -0.20441179 
-0.305920631 0.382679701 -0.226758868 0.734855294 
</fc_no_bias>
</layer>
<layer idx='4' type='comp'>
<avg_pool nr='0' nc='0' stride_y='1' stride_x='1' padding_y='0' padding_x='0'/>
</layer>
<layer idx='5' type='comp'>
<add_prev tag='2'/>
</layer>
<layer idx='6' type='comp'>
<avg_pool nr='2' nc='2' stride_y='2' stride_x='2' padding_y='0' padding_x='0'/>
</layer>
<layer idx='7' type='skip' id='1'/>
<layer idx='8' type='tag' id='2'/>
<layer idx='9' type='comp'>
<con num_filters='3' nr='3' nc='3' stride_y='2' stride_x='2' padding_y='0' padding_x='0' learning_rate_mult='1' weight_decay_mult='1' bias_learning_rate_mult='1' bias_weight_decay_mult='0' use_bias='true'>
 0.38455537 
0.175920129 
-0.660363913 
-0.556416214 
-0.226917312 
-0.628003359 
-0.320865452 
0.025978867 
-0.382843584 
-0.0789554119 
-0.183692902 
0.300364256 
0.685584486 
-0.695506573 
0.310725361 
0.368034273 
-0.067735374 
0.387266159 
-0.261165261 
-0.036481142 
0.396033108 
-0.660367012 
-0.00809005369 
-0.626443326 
-0.636434376 
0.165266931 
-0.128504366 
-0.671099842 
-0.536942184 
0.217809036 
  0.2585859 
0.144440934 
-0.49816829 
-0.418484062 
0.327060521 
0.348516196 
-0.098269321 
0.122617446 
-0.209348619 
0.123383142 
-0.187930018 
0.331448883 
0.243157461 
0.679993212 
-0.414810091 
0.436528504 
-0.106446281 
-0.189476416 
-0.364587724 
-0.138007864 
0.286622912 
0.484154761 
-0.213931739 
-0.291277468 
-0.239335686 
-0.214195132 
-0.207669735 
</con></layer>
<layer idx='10' type='tag' id='1'/>
<layer idx='11' type='comp'>
<relu/>
</layer>
<layer idx='12' type='comp'>
<add_prev tag='1'/>
</layer>
<layer idx='13' type='comp'>
<bn_con eps='0.0001' running_stats_window_size='100' learning_rate_mult='1' weight_decay_mult='0' bias_learning_rate_mult='1' bias_weight_decay_mult='1'>
0.773720384 
0.750963092 
-0.223620355 
-0.0871173665 
</bn_con>
</layer>
<layer idx='14' type='comp'>
<con num_filters='2' nr='3' nc='3' stride_y='1' stride_x='1' padding_y='1' padding_x='1' learning_rate_mult='1' weight_decay_mult='1' bias_learning_rate_mult='1' bias_weight_decay_mult='0' use_bias='true'>
0.345656395 
0.232810885 
-0.383609831 
0.186610207 
0.525423229 
0.579946876 
-0.611237228 
-0.2947537 
0.620449603 
-0.62825352 
0.344784528 
-0.66495508 
0.0843424425 
0.482873082 
-0.217017129 
0.70998925 
-0.680928409 
0.17658931 
0.175955832 
-0.145156145 
-0.328347594 
0.0138140013 
0.0704588667 
0.174668565 
0.0447052717 
0.64796257 
0.15842241 
0.0571892671 
0.393945634 
-0.27496466 
-0.236001283 
0.321953803 
-0.261759251 
-0.22907643 
0.206659645 
0.55674845 
-0.249873191 
0.112217106 
</con></layer>
<layer idx='15' type='tag' id='1'/>
<layer idx='16' type='comp'>
<htan/>
</layer>
<layer idx='17' type='comp'>
<con num_filters='2' nr='1' nc='1' stride_y='1' stride_x='1' padding_y='0' padding_x='0' learning_rate_mult='1' weight_decay_mult='1' bias_learning_rate_mult='1' bias_weight_decay_mult='0' use_bias='true'>
-1.02913356 
0.657518923 
1.43985653 
-1.22089815 
0.236434847 
-0.244796783 
</con></layer>
<layer idx='18' type='comp'>
<htan/>
</layer>
<layer idx='19' type='comp'>
<con num_filters='2' nr='1' nc='1' stride_y='1' stride_x='1' padding_y='0' padding_x='0' learning_rate_mult='1' weight_decay_mult='1' bias_learning_rate_mult='1' bias_weight_decay_mult='0' use_bias='true'>
1.34345472 
0.0857279822 
0.619815052 
0.793970704 
-0.239788547 
-0.0106361071 
</con></layer>
<layer idx='20' type='comp'>
<relu/>
</layer>
<layer idx='21' type='comp'>
<add_prev tag='1'/>
</layer>
<layer idx='22' type='comp'>
<bn_con eps='0.0001' running_stats_window_size='100' learning_rate_mult='1' weight_decay_mult='0' bias_learning_rate_mult='1' bias_weight_decay_mult='1'>
1.24999964 
1.03836608 
-0.218206733 
-0.218768552 
</bn_con>
</layer>
<layer idx='23' type='comp'>
<con num_filters='2' nr='3' nc='3' stride_y='1' stride_x='1' padding_y='1' padding_x='1' learning_rate_mult='1' weight_decay_mult='1' bias_learning_rate_mult='1' bias_weight_decay_mult='0' use_bias='true'>
0.216247454 
-0.124529898 
-0.0949683934 
0.0103119342 
0.270074457 
-0.088090755 
-0.0907382891 
-0.136186391 
0.054083433 
-0.270717353 
0.367724776 
0.562937975 
0.549622953 
0.0920102522 
-0.442768067 
-0.281210124 
0.064017117 
0.350474179 
0.169643745 
0.355570704 
-0.359296769 
-0.0377609916 
0.296406746 
0.00455645984 
-0.00537513662 
-0.178660721 
-0.0208267625 
0.116412506 
-0.644678771 
-0.622280657 
-0.0571899265 
0.279313654 
0.0155891534 
-0.104196236 
 0.58209008 
 0.25888133 
0.105717815 
0.168274119 
</con></layer>
<layer idx='24' type='tag' id='1'/>
<layer idx='25' type='comp'>
<relu/>
</layer>
<layer idx='26' type='comp'>
<add_prev tag='1'/>
</layer>
<layer idx='27' type='comp'>
<bn_con eps='0.0001' running_stats_window_size='100' learning_rate_mult='1' weight_decay_mult='0' bias_learning_rate_mult='1' bias_weight_decay_mult='1'>
1.23645937 
1.23297822 
0.0733725801 
-0.180017009 
</bn_con>
</layer>
<layer idx='28' type='comp'>
<con num_filters='2' nr='3' nc='3' stride_y='1' stride_x='1' padding_y='1' padding_x='1' learning_rate_mult='1' weight_decay_mult='1' bias_learning_rate_mult='1' bias_weight_decay_mult='0' use_bias='true'>
-0.661931813 
-0.0934956148 
-0.281967938 
-0.145937532 
-0.166479856 
-0.035000518 
-0.710742176 
-0.323622704 
-0.612490118 
0.218479544 
-0.216568142 
-0.0568655878 
0.286792666 
-0.374301314 
0.45250842 
-0.530273139 
0.338620961 
-0.0355703495 
-0.121272095 
-0.542066157 
0.236076728 
-0.398850232 
-0.206240758 
0.178393468 
0.18815355 
0.365411133 
0.339462042 
0.120541617 
-0.241969064 
-0.1730811 
-0.206893682 
0.424897879 
0.088379778 
0.432461292 
0.121404052 
-0.301706582 
0.010684222 
-0.173269734 
</con></layer>
<layer idx='29' type='tag' id='1'/>
<layer idx='30' type='comp'>
<relu/>
</layer>
<layer idx='31' type='comp'>
<add_prev tag='1'/>
</layer>
<layer idx='32' type='comp'>
<bn_con eps='0.0001' running_stats_window_size='100' learning_rate_mult='1' weight_decay_mult='0' bias_learning_rate_mult='1' bias_weight_decay_mult='1'>
1.2401222 
0.750209689 
0.246647149 
-0.249055296 
</bn_con>
</layer>
<layer idx='33' type='comp'>
<con num_filters='2' nr='3' nc='3' stride_y='1' stride_x='1' padding_y='1' padding_x='1' learning_rate_mult='1' weight_decay_mult='1' bias_learning_rate_mult='1' bias_weight_decay_mult='0' use_bias='true'>
0.437942207 
-0.400974244 
0.0853539556 
0.538337827 
-0.625834763 
0.182370454 
0.299183309 
-0.158275515 
0.151454791 
-0.485636473 
-0.399323791 
0.451335818 
-0.205622315 
0.736096025 
-0.10279011 
0.703659117 
 0.71281743 
-0.119301297 
0.125163674 
  0.2194307 
0.0183374193 
-0.101933621 
-0.297175825 
0.249987498 
 0.34480226 
 0.48416841 
-0.00435273396 
0.349641383 
-0.253379852 
-0.375028908 
-0.356551588 
-0.126355067 
0.00871956721 
0.374682665 
0.0314227939 
0.593348026 
 0.10182859 
-0.24268347 
</con></layer>
<layer idx='34' type='tag' id='1'/>
<layer idx='35' type='comp'>
<relu/>
</layer>
<layer idx='36' type='comp'>
<add_prev tag='1'/>
</layer>
<layer idx='37' type='comp'>
<bn_con eps='0.0001' running_stats_window_size='100' learning_rate_mult='1' weight_decay_mult='0' bias_learning_rate_mult='1' bias_weight_decay_mult='1'>
0.934391201 
 1.22075224 
0.197617874 
-0.00904832873 
</bn_con>
</layer>
<layer idx='38' type='comp'>
<con num_filters='2' nr='3' nc='3' stride_y='1' stride_x='1' padding_y='1' padding_x='1' learning_rate_mult='1' weight_decay_mult='1' bias_learning_rate_mult='1' bias_weight_decay_mult='0' use_bias='true'>
-0.0201883614 
-0.652225316 
-0.40546003 
-0.627742648 
-0.103656895 
-0.33031103 
0.328098357 
-0.305692464 
-0.307252347 
0.181879729 
-0.404459119 
-0.651530981 
0.290475368 
0.156014487 
0.440197974 
0.21659486 
0.442524552 
-0.109144703 
-0.272012293 
-0.0679708794 
0.302431494 
-0.766495764 
0.599561393 
0.254201442 
-0.401695371 
0.686456978 
0.367414117 
-0.644016266 
0.126128346 
-0.0649477318 
-0.0472529642 
0.114112698 
-0.684496164 
-0.46529609 
-0.351105332 
-0.298688293 
-0.242066517 
-0.203231916 
</con></layer>
<layer idx='39' type='tag' id='1'/>
<layer idx='40' type='comp'>
<relu/>
</layer>
<layer idx='41' type='comp'>
<add_prev tag='1'/>
</layer>
<layer idx='42' type='comp'>
<bn_con eps='0.0001' running_stats_window_size='100' learning_rate_mult='1' weight_decay_mult='0' bias_learning_rate_mult='1' bias_weight_decay_mult='1'>
0.90724045 
1.09479463 
0.244358048 
0.144160837 
</bn_con>
</layer>
<layer idx='43' type='comp'>
<con num_filters='2' nr='3' nc='3' stride_y='1' stride_x='1' padding_y='1' padding_x='1' learning_rate_mult='1' weight_decay_mult='1' bias_learning_rate_mult='1' bias_weight_decay_mult='0' use_bias='true'>
0.342007428 
0.364002198 
0.657488406 
-0.330265045 
-0.62509191 
0.54627651 
0.307757288 
0.412603378 
-0.485412329 
-0.140465647 
-0.395768911 
0.530712843 
-0.629863083 
0.275713742 
0.22830908 
-0.695416391 
0.0116283661 
0.211379305 
-0.264401048 
-0.279424548 
-0.244049951 
-0.307387322 
-0.234176204 
0.0388149172 
-0.104155257 
0.219921157 
0.375160962 
-0.303969443 
-0.610077143 
0.0388791896 
0.0793105736 
-0.0779806897 
0.226152137 
-0.710934162 
-0.107245475 
-0.248944432 
-0.213977769 
0.0907690376 
</con></layer>
<layer idx='44' type='tag' id='1'/>
<layer idx='45' type='comp'>
<htan/>
</layer>
<layer idx='46' type='comp'>
<con num_filters='2' nr='1' nc='1' stride_y='1' stride_x='1' padding_y='0' padding_x='0' learning_rate_mult='1' weight_decay_mult='1' bias_learning_rate_mult='1' bias_weight_decay_mult='0' use_bias='true'>
-0.450611919 
0.0505039617 
0.0963546485 
-0.0621910878 
</con></layer>
<layer idx='47' type='input'>
<input/></layer>
</net>
