module {
  util.func public @graph$async(%arg0: !hal.buffer_view, %arg1: !hal.fence, %arg2: !hal.fence) -> !hal.buffer_view attributes {inlining_policy = #util.inline.never, iree.abi.model = "coarse-fences", iree.abi.stub} {
    %c0_i64 = arith.constant 0 : i64
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant 0xFF800000 : f32
    %cst_1 = arith.constant dense<"0xE2C4F23CE413FFBC64921A3E7E8CCA3CE74901BE6C8CAE3DBC5D9D3E2D96643E59DA29BEE4B598BED76E16BE26971F3CB64A0CBFBD3A53BD225B96BE49BD30BEA35C03BE11AF98BD9AB3C63DBF9E7B3E212FF8BC7AE7A43E018D20BE29AEA93D8E0F5A3E9B86B53C487333BE82775EBEDEF3DCBD9B95543D39AE73BE1BF249BDBDB819BDBB89023E603D4F3D7E8BAB3DB8CE1DBE7844FABC39383D3E033AB43E87F197BE1CB3B63E6E6BA23E9E933C3EAB507F3D498997BD0BF4AF3E2890EC3EA66BD93EC6B49E3E9883AC3DC1D191BE189B89BA3B721E3E997A9BBE8DBBBE3DC780CF3D0BFF273E1AE68EBE3CB51FBEDDACD2BDD22B8DBEF9E7D13E9962EFBDB5CC9E3DA7A279BDC217BF3E30579F3E8DDD183E95F504BF34EC483C8F03253EB650723E332315BE29E1DB3E5A599FBE73AA1FBECEAE613EBB6F3D3CDAA5F13ED800363DC1D318BEBD41B6BDD5AD83BE9C309ABED327183E09450C3E0F3A9C3E882136BE3BD7CB3E2FBA8ABDB8FFBD3EE3E9D0BDFE8331BEE326713D5BF3783ECC711B3D9E520DBE99DBA1BE8522A9BE78A7F23D53E06E3EB19D1EBD64A781BE78B7523E73849ABE011B2CBE69E3153E"> : tensor<4x3x3x3xf32>
    %cst_2 = arith.constant dense<[[[[-0.90256834]], [[6.300420e-01]], [[-1.1849159]], [[-0.146930605]]], [[[-0.125243932]], [[-0.638618827]], [[0.375459701]], [[-0.122676387]]], [[[-0.26752612]], [[0.318336755]], [[-0.291843861]], [[0.850573062]]], [[[0.215221405]], [[-0.290468454]], [[-1.19061422]], [[-0.800832033]]]]> : tensor<4x4x1x1xf32>
    %cst_3 = arith.constant dense<[-0.0804305672, -0.0289981905, -0.0919993594, 0.0675064549, 0.0347901769, -0.0556796193]> : tensor<6xf32>
    %cst_4 = arith.constant dense<[[-0.551109135, 0.150858045, 0.4786928, -0.056918174, 0.209176257, -0.188013569], [3.378460e-02, -0.145641461, 0.14702107, -0.75488627, 0.322095275, -0.114966244], [0.179304034, -0.170155063, 0.160180598, -0.536281407, 0.594577193, -0.851772308], [-0.519619405, 0.117833033, 0.731421113, 0.13906315, -0.123954229, -0.712545096], [-0.0956383347, -0.00993850547, 0.845284342, 0.311062604, -0.764546453, 1.01338959]]> : tensor<5x6xf32>
    %cst_5 = arith.constant dense<[-0.039500989, -0.0879459679, 0.147482261, -0.00497557595, -0.0367402583]> : tensor<5xf32>
    %cst_6 = arith.constant dense<[[[[0.142098203]], [[0.0726093799]], [[0.0843732655]], [[0.1164864]]]]> : tensor<1x4x1x1xf32>
    %cst_7 = arith.constant dense<[[[[1.07875884]], [[1.08440793]], [[1.00755942]], [[0.857322633]]]]> : tensor<1x4x1x1xf32>
    %cst_8 = arith.constant 9.99999974E-6 : f32
    %cst_9 = arith.constant dense<[[[[0.574985862]], [[0.838636934]], [[0.741835892]], [[0.810927987]]]]> : tensor<1x4x1x1xf32>
    %cst_10 = arith.constant dense<[[[[-0.00757015264]], [[0.0202114396]], [[0.0694171935]], [[-0.0758369714]]]]> : tensor<1x4x1x1xf32>
    %cst_11 = arith.constant dense<[[[-0.0551319309, -0.314153045, -0.580831885], [0.10551291, -0.232109338, -0.420415908], [-0.425803393, 0.109580815, 0.146427214]], [[5.398910e-01, -0.00568063976, 0.425329298], [0.572472215, 0.469553143, -0.965631246], [5.016080e-01, 0.138649285, 0.173003927]], [[0.15155296, 0.156259954, 0.130400315], [-0.146525741, -0.776339352, -0.0444642529], [-0.328122139, 0.440974861, -0.117888436]], [[0.0340786725, -0.346850187, -0.208460748], [-0.0047083525, -0.60640186, 0.122754186], [-0.0433038175, -0.484068096, -0.979074478]]]> : tensor<4x3x3xf32>
    %cst_12 = arith.constant dense<[[[[0.164733902]], [[0.0917487964]], [[0.106693484]], [[0.00476727309]]]]> : tensor<1x4x1x1xf32>
    %cst_13 = arith.constant dense<[[[[1.09166551]], [[1.03709471]], [[1.06131887]], [[0.984780728]]]]> : tensor<1x4x1x1xf32>
    %cst_14 = arith.constant dense<[[[[0.851305186]], [[0.770241618]], [[0.746999145]], [[0.776384532]]]]> : tensor<1x4x1x1xf32>
    %cst_15 = arith.constant dense<[[[[0.181647599]], [[-0.00498009706]], [[0.00866192672]], [[-0.148707286]]]]> : tensor<1x4x1x1xf32>
    %cst_16 = arith.constant dense<[[[[-0.0663535222]], [[-0.0613417849]], [[-0.160514936]], [[0.0729349405]]]]> : tensor<1x4x1x1xf32>
    %cst_17 = arith.constant dense<[[[[1.08061397]], [[0.952362298]], [[1.01633394]], [[0.870735407]]]]> : tensor<1x4x1x1xf32>
    %cst_18 = arith.constant dense<[[[[0.908683062]], [[0.794939577]], [[0.771687507]], [[0.964325189]]]]> : tensor<1x4x1x1xf32>
    %cst_19 = arith.constant dense<[[[[-0.128264919]], [[-0.0585657805]], [[-0.0472587682]], [[0.0586337298]]]]> : tensor<1x4x1x1xf32>
    %cst_20 = arith.constant dense<"0x34780BBED8A9CB3E667D203DE0BC2A3F62B268BEB5882B3E302B67BDF541273ECE6D08BB5CE425BE363C80BE2A95623F5DE8B6BC6D0815BF7FBA3FBE496E483EDECD13BE8313C93EF927943E932034BDAF960BBEE28294BE96E94EBEA6BBD9BE0403B23EB51BEB3EC8A8B9BE9BA7AEBECBB102BF92758EBE968F65BFABD4A8BEAFAFBF3E295DCCBD329E7C3E788A10BE621D023FD98E6B3DA1D7E1BD53A03C3F76D4BFBDB57FB4BEB8BD6E3D20AD37BCC49A9D3E123888BE84E06D3E46137C3EDF5E45BE9B05413DB39275BE705B2D3F612550BE29EE05BE5B889DBE14A1CCBD2255DEBA06F6623E3E7634BE5FA95BBD085CD1BE369574BE0FA84B3FC1E5993ED7FD66BE67ABC5BE593190BE352ECDBB1A40243C15095CBE6928BEBEDC3AD23E0D85053E7672DDBDD57482BDEE871CBEE9F958BF95C2083D6F3A9EBECB3294BE82433DBE8878583EA401ADBE3CFDD3BE75243D3E75FE5E3E65BB8DBE233F263E406AACBD3E20B23D3E5FBABED534763EFCD7B13E2B523C3E120C253E1C638BBF07169A3DEFB1F0BB5BDE2DBDA5663ABEB7ED823C85A5F33D0DF49BBDCDF508BE79C2B53E0760A3BE3742983EBF10513D"> : tensor<2x3x2x3x3xf32>
    %cst_21 = arith.constant 4.000000e+00 : f32
    %0 = hal.tensor.import wait(%arg1) => %arg0 : !hal.buffer_view -> tensor<1x3x12x12xf32>
    %padded = tensor.pad %0 low[0, 0, 1, 1] high[0, 0, 1, 1] {
    ^bb0(%arg3: index, %arg4: index, %arg5: index, %arg6: index):
      tensor.yield %cst : f32
    } : tensor<1x3x12x12xf32> to tensor<1x3x14x14xf32>
    %1 = tensor.empty() : tensor<1x4x12x12xf32>
    %2 = linalg.fill ins(%cst : f32) outs(%1 : tensor<1x4x12x12xf32>) -> tensor<1x4x12x12xf32>
    %3 = linalg.conv_2d_nchw_fchw {dilations = dense<1> : vector<2xi64>, strides = dense<1> : vector<2xi64>} ins(%padded, %cst_1 : tensor<1x3x14x14xf32>, tensor<4x3x3x3xf32>) outs(%2 : tensor<1x4x12x12xf32>) -> tensor<1x4x12x12xf32>
    %4 = tensor.empty() : tensor<1x4x1x1xf32>
    %5 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%cst_7 : tensor<1x4x1x1xf32>) outs(%4 : tensor<1x4x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %60 = arith.addf %in, %cst_8 : f32
      linalg.yield %60 : f32
    } -> tensor<1x4x1x1xf32>
    %6 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%5 : tensor<1x4x1x1xf32>) outs(%4 : tensor<1x4x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %60 = math.rsqrt %in : f32
      linalg.yield %60 : f32
    } -> tensor<1x4x1x1xf32>
    %7 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, 0, 0)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%3, %cst_6 : tensor<1x4x12x12xf32>, tensor<1x4x1x1xf32>) outs(%1 : tensor<1x4x12x12xf32>) {
    ^bb0(%in: f32, %in_27: f32, %out: f32):
      %60 = arith.subf %in, %in_27 : f32
      linalg.yield %60 : f32
    } -> tensor<1x4x12x12xf32>
    %8 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, 0, 0)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%7, %6 : tensor<1x4x12x12xf32>, tensor<1x4x1x1xf32>) outs(%1 : tensor<1x4x12x12xf32>) {
    ^bb0(%in: f32, %in_27: f32, %out: f32):
      %60 = arith.mulf %in, %in_27 : f32
      linalg.yield %60 : f32
    } -> tensor<1x4x12x12xf32>
    %9 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, 0, 0)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%8, %cst_9 : tensor<1x4x12x12xf32>, tensor<1x4x1x1xf32>) outs(%1 : tensor<1x4x12x12xf32>) {
    ^bb0(%in: f32, %in_27: f32, %out: f32):
      %60 = arith.mulf %in, %in_27 : f32
      linalg.yield %60 : f32
    } -> tensor<1x4x12x12xf32>
    %10 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, 0, 0)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%9, %cst_10 : tensor<1x4x12x12xf32>, tensor<1x4x1x1xf32>) outs(%1 : tensor<1x4x12x12xf32>) {
    ^bb0(%in: f32, %in_27: f32, %out: f32):
      %60 = arith.addf %in, %in_27 : f32
      linalg.yield %60 : f32
    } -> tensor<1x4x12x12xf32>
    %11 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%10 : tensor<1x4x12x12xf32>) outs(%1 : tensor<1x4x12x12xf32>) {
    ^bb0(%in: f32, %out: f32):
      %60 = arith.cmpf ugt, %in, %cst : f32
      %61 = arith.select %60, %in, %cst : f32
      linalg.yield %61 : f32
    } -> tensor<1x4x12x12xf32>
    %padded_22 = tensor.pad %11 low[0, 0, 1, 1] high[0, 0, 1, 1] {
    ^bb0(%arg3: index, %arg4: index, %arg5: index, %arg6: index):
      tensor.yield %cst_0 : f32
    } : tensor<1x4x12x12xf32> to tensor<1x4x14x14xf32>
    %12 = tensor.empty() : tensor<1x4x6x6xf32>
    %13 = linalg.fill ins(%cst_0 : f32) outs(%12 : tensor<1x4x6x6xf32>) -> tensor<1x4x6x6xf32>
    %14 = tensor.empty() : tensor<3x3xf32>
    %15 = linalg.pooling_nchw_max {dilations = dense<1> : vector<2xi64>, strides = dense<2> : vector<2xi64>} ins(%padded_22, %14 : tensor<1x4x14x14xf32>, tensor<3x3xf32>) outs(%13 : tensor<1x4x6x6xf32>) -> tensor<1x4x6x6xf32>
    %padded_23 = tensor.pad %15 low[0, 0, 1, 1] high[0, 0, 1, 1] {
    ^bb0(%arg3: index, %arg4: index, %arg5: index, %arg6: index):
      tensor.yield %cst : f32
    } : tensor<1x4x6x6xf32> to tensor<1x4x8x8xf32>
    %16 = linalg.fill ins(%cst : f32) outs(%12 : tensor<1x4x6x6xf32>) -> tensor<1x4x6x6xf32>
    %17 = linalg.depthwise_conv_2d_nchw_chw {dilations = dense<1> : vector<2xi64>, strides = dense<1> : vector<2xi64>} ins(%padded_23, %cst_11 : tensor<1x4x8x8xf32>, tensor<4x3x3xf32>) outs(%16 : tensor<1x4x6x6xf32>) -> tensor<1x4x6x6xf32>
    %18 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%cst_13 : tensor<1x4x1x1xf32>) outs(%4 : tensor<1x4x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %60 = arith.addf %in, %cst_8 : f32
      linalg.yield %60 : f32
    } -> tensor<1x4x1x1xf32>
    %19 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%18 : tensor<1x4x1x1xf32>) outs(%4 : tensor<1x4x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %60 = math.rsqrt %in : f32
      linalg.yield %60 : f32
    } -> tensor<1x4x1x1xf32>
    %20 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, 0, 0)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%17, %cst_12 : tensor<1x4x6x6xf32>, tensor<1x4x1x1xf32>) outs(%12 : tensor<1x4x6x6xf32>) {
    ^bb0(%in: f32, %in_27: f32, %out: f32):
      %60 = arith.subf %in, %in_27 : f32
      linalg.yield %60 : f32
    } -> tensor<1x4x6x6xf32>
    %21 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, 0, 0)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%20, %19 : tensor<1x4x6x6xf32>, tensor<1x4x1x1xf32>) outs(%12 : tensor<1x4x6x6xf32>) {
    ^bb0(%in: f32, %in_27: f32, %out: f32):
      %60 = arith.mulf %in, %in_27 : f32
      linalg.yield %60 : f32
    } -> tensor<1x4x6x6xf32>
    %22 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, 0, 0)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%21, %cst_14 : tensor<1x4x6x6xf32>, tensor<1x4x1x1xf32>) outs(%12 : tensor<1x4x6x6xf32>) {
    ^bb0(%in: f32, %in_27: f32, %out: f32):
      %60 = arith.mulf %in, %in_27 : f32
      linalg.yield %60 : f32
    } -> tensor<1x4x6x6xf32>
    %23 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, 0, 0)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%22, %cst_15 : tensor<1x4x6x6xf32>, tensor<1x4x1x1xf32>) outs(%12 : tensor<1x4x6x6xf32>) {
    ^bb0(%in: f32, %in_27: f32, %out: f32):
      %60 = arith.addf %in, %in_27 : f32
      linalg.yield %60 : f32
    } -> tensor<1x4x6x6xf32>
    %24 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%23 : tensor<1x4x6x6xf32>) outs(%12 : tensor<1x4x6x6xf32>) {
    ^bb0(%in: f32, %out: f32):
      %60 = arith.cmpf ugt, %in, %cst : f32
      %61 = arith.select %60, %in, %cst : f32
      linalg.yield %61 : f32
    } -> tensor<1x4x6x6xf32>
    %25 = linalg.conv_2d_nchw_fchw {dilations = dense<1> : vector<2xi64>, strides = dense<1> : vector<2xi64>} ins(%24, %cst_2 : tensor<1x4x6x6xf32>, tensor<4x4x1x1xf32>) outs(%16 : tensor<1x4x6x6xf32>) -> tensor<1x4x6x6xf32>
    %26 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%cst_17 : tensor<1x4x1x1xf32>) outs(%4 : tensor<1x4x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %60 = arith.addf %in, %cst_8 : f32
      linalg.yield %60 : f32
    } -> tensor<1x4x1x1xf32>
    %27 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%26 : tensor<1x4x1x1xf32>) outs(%4 : tensor<1x4x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %60 = math.rsqrt %in : f32
      linalg.yield %60 : f32
    } -> tensor<1x4x1x1xf32>
    %28 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, 0, 0)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%25, %cst_16 : tensor<1x4x6x6xf32>, tensor<1x4x1x1xf32>) outs(%12 : tensor<1x4x6x6xf32>) {
    ^bb0(%in: f32, %in_27: f32, %out: f32):
      %60 = arith.subf %in, %in_27 : f32
      linalg.yield %60 : f32
    } -> tensor<1x4x6x6xf32>
    %29 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, 0, 0)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%28, %27 : tensor<1x4x6x6xf32>, tensor<1x4x1x1xf32>) outs(%12 : tensor<1x4x6x6xf32>) {
    ^bb0(%in: f32, %in_27: f32, %out: f32):
      %60 = arith.mulf %in, %in_27 : f32
      linalg.yield %60 : f32
    } -> tensor<1x4x6x6xf32>
    %30 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, 0, 0)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%29, %cst_18 : tensor<1x4x6x6xf32>, tensor<1x4x1x1xf32>) outs(%12 : tensor<1x4x6x6xf32>) {
    ^bb0(%in: f32, %in_27: f32, %out: f32):
      %60 = arith.mulf %in, %in_27 : f32
      linalg.yield %60 : f32
    } -> tensor<1x4x6x6xf32>
    %31 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, 0, 0)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%30, %cst_19 : tensor<1x4x6x6xf32>, tensor<1x4x1x1xf32>) outs(%12 : tensor<1x4x6x6xf32>) {
    ^bb0(%in: f32, %in_27: f32, %out: f32):
      %60 = arith.addf %in, %in_27 : f32
      linalg.yield %60 : f32
    } -> tensor<1x4x6x6xf32>
    %32 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%15, %31 : tensor<1x4x6x6xf32>, tensor<1x4x6x6xf32>) outs(%12 : tensor<1x4x6x6xf32>) {
    ^bb0(%in: f32, %in_27: f32, %out: f32):
      %60 = arith.addf %in, %in_27 : f32
      linalg.yield %60 : f32
    } -> tensor<1x4x6x6xf32>
    %33 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%32 : tensor<1x4x6x6xf32>) outs(%12 : tensor<1x4x6x6xf32>) {
    ^bb0(%in: f32, %out: f32):
      %60 = arith.cmpf ugt, %in, %cst : f32
      %61 = arith.select %60, %in, %cst : f32
      linalg.yield %61 : f32
    } -> tensor<1x4x6x6xf32>
    %34 = tensor.empty() : tensor<1x6x2x2xf32>
    %broadcasted = linalg.broadcast ins(%cst_3 : tensor<6xf32>) outs(%34 : tensor<1x6x2x2xf32>) dimensions = [0, 2, 3] 
    %expanded = tensor.expand_shape %33 [[0], [1, 2], [3], [4]] output_shape [1, 2, 2, 6, 6] : tensor<1x4x6x6xf32> into tensor<1x2x2x6x6xf32>
    %expanded_24 = tensor.expand_shape %broadcasted [[0], [1, 2], [3], [4]] output_shape [1, 2, 3, 2, 2] : tensor<1x6x2x2xf32> into tensor<1x2x3x2x2xf32>
    %35 = linalg.conv_2d_ngchw_gfchw {dilations = dense<1> : vector<2xi64>, strides = dense<2> : vector<2xi64>} ins(%expanded, %cst_20 : tensor<1x2x2x6x6xf32>, tensor<2x3x2x3x3xf32>) outs(%expanded_24 : tensor<1x2x3x2x2xf32>) -> tensor<1x2x3x2x2xf32>
    %collapsed = tensor.collapse_shape %35 [[0], [1, 2], [3], [4]] : tensor<1x2x3x2x2xf32> into tensor<1x6x2x2xf32>
    %36 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%collapsed : tensor<1x6x2x2xf32>) outs(%34 : tensor<1x6x2x2xf32>) {
    ^bb0(%in: f32, %out: f32):
      %60 = arith.cmpf ugt, %in, %cst : f32
      %61 = arith.select %60, %in, %cst : f32
      linalg.yield %61 : f32
    } -> tensor<1x6x2x2xf32>
    %37 = tensor.empty() : tensor<1x6x1x1xf32>
    %38 = linalg.fill ins(%cst : f32) outs(%37 : tensor<1x6x1x1xf32>) -> tensor<1x6x1x1xf32>
    %39 = tensor.empty() : tensor<2x2xf32>
    %40 = linalg.pooling_nchw_sum {dilations = dense<1> : vector<2xi64>, strides = dense<1> : vector<2xi64>} ins(%36, %39 : tensor<1x6x2x2xf32>, tensor<2x2xf32>) outs(%38 : tensor<1x6x1x1xf32>) -> tensor<1x6x1x1xf32>
    %41 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%40 : tensor<1x6x1x1xf32>) outs(%37 : tensor<1x6x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %60 = arith.divf %in, %cst_21 : f32
      linalg.yield %60 : f32
    } -> tensor<1x6x1x1xf32>
    %collapsed_25 = tensor.collapse_shape %41 [[0], [1, 2, 3]] : tensor<1x6x1x1xf32> into tensor<1x6xf32>
    %42 = tensor.empty() : tensor<6x5xf32>
    %transposed = linalg.transpose ins(%cst_4 : tensor<5x6xf32>) outs(%42 : tensor<6x5xf32>) permutation = [1, 0] 
    %43 = tensor.empty() : tensor<1x5xf32>
    %44 = linalg.fill ins(%cst : f32) outs(%43 : tensor<1x5xf32>) -> tensor<1x5xf32>
    %45 = linalg.matmul ins(%collapsed_25, %transposed : tensor<1x6xf32>, tensor<6x5xf32>) outs(%44 : tensor<1x5xf32>) -> tensor<1x5xf32>
    %46 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%45, %cst_5 : tensor<1x5xf32>, tensor<5xf32>) outs(%43 : tensor<1x5xf32>) {
    ^bb0(%in: f32, %in_27: f32, %out: f32):
      %60 = arith.addf %in, %in_27 : f32
      linalg.yield %60 : f32
    } -> tensor<1x5xf32>
    %47 = tensor.empty() : tensor<1xi64>
    %48 = linalg.fill ins(%c0_i64 : i64) outs(%47 : tensor<1xi64>) -> tensor<1xi64>
    %49 = tensor.empty() : tensor<1xf32>
    %50 = linalg.fill ins(%cst_0 : f32) outs(%49 : tensor<1xf32>) -> tensor<1xf32>
    %51:2 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0)>, affine_map<(d0, d1) -> (d0)>], iterator_types = ["parallel", "reduction"]} ins(%46 : tensor<1x5xf32>) outs(%50, %48 : tensor<1xf32>, tensor<1xi64>) {
    ^bb0(%in: f32, %out: f32, %out_27: i64):
      %60 = linalg.index 1 : index
      %61 = arith.index_cast %60 : index to i64
      %62 = arith.maximumf %in, %out : f32
      %63 = arith.cmpf ogt, %in, %out : f32
      %64 = arith.select %63, %61, %out_27 : i64
      linalg.yield %62, %64 : f32, i64
    } -> (tensor<1xf32>, tensor<1xi64>)
    %expanded_26 = tensor.expand_shape %51#0 [[0, 1]] output_shape [1, 1] : tensor<1xf32> into tensor<1x1xf32>
    %52 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, 0)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%46, %expanded_26 : tensor<1x5xf32>, tensor<1x1xf32>) outs(%43 : tensor<1x5xf32>) {
    ^bb0(%in: f32, %in_27: f32, %out: f32):
      %60 = arith.subf %in, %in_27 : f32
      linalg.yield %60 : f32
    } -> tensor<1x5xf32>
    %53 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%52 : tensor<1x5xf32>) outs(%43 : tensor<1x5xf32>) {
    ^bb0(%in: f32, %out: f32):
      %60 = math.exp %in : f32
      linalg.yield %60 : f32
    } -> tensor<1x5xf32>
    %54 = tensor.empty() : tensor<1x1xf32>
    %55 = linalg.fill ins(%cst : f32) outs(%54 : tensor<1x1xf32>) -> tensor<1x1xf32>
    %56 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, 0)>], iterator_types = ["parallel", "reduction"]} ins(%53 : tensor<1x5xf32>) outs(%55 : tensor<1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %60 = arith.addf %in, %out : f32
      linalg.yield %60 : f32
    } -> tensor<1x1xf32>
    %57 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, 0)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%53, %56 : tensor<1x5xf32>, tensor<1x1xf32>) outs(%43 : tensor<1x5xf32>) {
    ^bb0(%in: f32, %in_27: f32, %out: f32):
      %60 = arith.divf %in, %in_27 : f32
      linalg.yield %60 : f32
    } -> tensor<1x5xf32>
    %58 = hal.tensor.barrier join(%57 : tensor<1x5xf32>) => %arg2 : !hal.fence
    %59 = hal.tensor.export %58 : tensor<1x5xf32> -> !hal.buffer_view
    util.return %59 : !hal.buffer_view
  }
  util.func public @graph(%arg0: !hal.buffer_view) -> !hal.buffer_view attributes {iree.abi.stub} {
    %0 = util.null : !hal.fence
    %c-1_i32 = arith.constant -1 : i32
    %c0 = arith.constant 0 : index
    %device_0 = hal.devices.get %c0 : !hal.device
    %fence = hal.fence.create device(%device_0 : !hal.device) flags("None") : !hal.fence
    %1 = util.call @graph$async(%arg0, %0, %fence) : (!hal.buffer_view, !hal.fence, !hal.fence) -> !hal.buffer_view
    %status = hal.fence.await until([%fence]) timeout_millis(%c-1_i32) flags("None") : i32
    util.return %1 : !hal.buffer_view
  }
}