module {
  util.func public @graph$async(%arg0: !hal.buffer_view, %arg1: !hal.buffer_view, %arg2: !hal.buffer_view, %arg3: !hal.fence, %arg4: !hal.fence) -> (!hal.buffer_view, !hal.buffer_view, !hal.buffer_view, !hal.buffer_view, !hal.buffer_view, !hal.buffer_view) attributes {inlining_policy = #util.inline.never, iree.abi.model = "coarse-fences", iree.abi.stub} {
    %cst = arith.constant 0xFF800000 : f32
    %c0_i32 = arith.constant 0 : i32
    %cst_0 = arith.constant 0x7F800000 : f32
    %c0_i64 = arith.constant 0 : i64
    %c2 = arith.constant 2 : index
    %cst_1 = arith.constant 0.000000e+00 : f32
    %c0 = arith.constant 0 : index
    %c120_i64 = arith.constant 120 : i64
    %cst_2 = arith.constant 3.000000e-01 : f32
    %cst_3 = arith.constant dense<[3, 1]> : tensor<2xi64>
    %0 = hal.buffer_view.dim<%arg0 : !hal.buffer_view>[0] : index
    %1 = hal.tensor.import wait(%arg3) => %arg0 : !hal.buffer_view -> tensor<?x9xf32>{%0}
    %2 = hal.tensor.import wait(%arg3) => %arg1 : !hal.buffer_view -> tensor<4x2xf32>
    %3 = hal.tensor.import wait(%arg3) => %arg2 : !hal.buffer_view -> tensor<2x2xf32>
    %dim = tensor.dim %1, %c0 : tensor<?x9xf32>
    %4 = tensor.empty(%dim) : tensor<?x9xi8>
    %5 = iree_linalg_ext.quantize_affine <indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> ()>, affine_map<(d0, d1) -> ()>, affine_map<(d0, d1) -> (d0, d1)>], quant_min = 0, quant_max = 255, storage_unsigned> ins(%1, %cst_2, %c120_i64 : tensor<?x9xf32>, f32, i64) outs(%4 : tensor<?x9xi8>) -> tensor<?x9xi8>
    %6 = tensor.empty(%dim) : tensor<?x9xf32>
    %7 = iree_linalg_ext.dequantize_affine <indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> ()>, affine_map<(d0, d1) -> ()>, affine_map<(d0, d1) -> (d0, d1)>], quant_min = 0, quant_max = 255, input_unsigned> ins(%5, %cst_2, %c120_i64 : tensor<?x9xi8>, f32, i64) outs(%6 : tensor<?x9xf32>) -> tensor<?x9xf32>
    %dim_4 = tensor.dim %7, %c0 : tensor<?x9xf32>
    %8 = tensor.empty(%dim_4) : tensor<?x9xi64>
    %9 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} outs(%8 : tensor<?x9xi64>) {
    ^bb0(%out: i64):
      %42 = linalg.index 1 : index
      %43 = arith.index_cast %42 : index to i64
      linalg.yield %43 : i64
    } -> tensor<?x9xi64>
    %10 = tensor.empty(%dim_4) : tensor<?x9xf32>
    %11:2 = iree_linalg_ext.sort dimension(1) ins(%7, %9 : tensor<?x9xf32>, tensor<?x9xi64>) outs(%10, %8 : tensor<?x9xf32>, tensor<?x9xi64>) {
    ^bb0(%arg5: f32, %arg6: f32, %arg7: i64, %arg8: i64):
      %42 = arith.cmpf oge, %arg5, %arg6 : f32
      %43 = arith.cmpf oge, %arg6, %arg5 : f32
      %44 = arith.xori %42, %43 : i1
      %45 = arith.cmpi slt, %arg7, %arg8 : i64
      %46 = arith.select %44, %42, %45 : i1
      iree_linalg_ext.yield %46 : i1
    } -> tensor<?x9xf32>, tensor<?x9xi64>
    %dim_5 = tensor.dim %11#0, %c0 : tensor<?x9xf32>
    %extracted_slice = tensor.extract_slice %11#0[0, 0] [%dim_5, 3] [1, 1] : tensor<?x9xf32> to tensor<?x3xf32>
    %dim_6 = tensor.dim %11#1, %c0 : tensor<?x9xi64>
    %extracted_slice_7 = tensor.extract_slice %11#1[0, 0] [%dim_6, 3] [1, 1] : tensor<?x9xi64> to tensor<?x3xi64>
    %12 = tensor.empty(%dim_4) : tensor<?xf32>
    %13 = tensor.empty(%dim_4) : tensor<?xi32>
    %14 = linalg.fill ins(%cst_0 : f32) outs(%12 : tensor<?xf32>) -> tensor<?xf32>
    %15 = linalg.fill ins(%c0_i32 : i32) outs(%13 : tensor<?xi32>) -> tensor<?xi32>
    %16:2 = iree_linalg_ext.arg_compare dimension(1) ins(%7 : tensor<?x9xf32>) outs(%14, %15 : tensor<?xf32>, tensor<?xi32>) {
    ^bb0(%arg5: f32, %arg6: f32):
      %42 = arith.cmpf olt, %arg5, %arg6 : f32
      iree_linalg_ext.yield %42 : i1
    } -> tensor<?xf32>, tensor<?xi32>
    %17 = tensor.empty(%dim_4) : tensor<?xi64>
    %18 = linalg.generic {indexing_maps = [affine_map<(d0) -> (d0)>, affine_map<(d0) -> (d0)>], iterator_types = ["parallel"]} ins(%16#1 : tensor<?xi32>) outs(%17 : tensor<?xi64>) {
    ^bb0(%in: i32, %out: i64):
      %42 = arith.extsi %in : i32 to i64
      linalg.yield %42 : i64
    } -> tensor<?xi64>
    %dim_8 = tensor.dim %18, %c0 : tensor<?xi64>
    %expanded = tensor.expand_shape %18 [[0, 1]] output_shape [%dim_8, 1] : tensor<?xi64> into tensor<?x1xi64>
    %19 = linalg.fill ins(%cst : f32) outs(%12 : tensor<?xf32>) -> tensor<?xf32>
    %20:2 = iree_linalg_ext.arg_compare dimension(1) ins(%7 : tensor<?x9xf32>) outs(%19, %15 : tensor<?xf32>, tensor<?xi32>) {
    ^bb0(%arg5: f32, %arg6: f32):
      %42 = arith.cmpf oge, %arg5, %arg6 : f32
      iree_linalg_ext.yield %42 : i1
    } -> tensor<?xf32>, tensor<?xi32>
    %21 = linalg.generic {indexing_maps = [affine_map<(d0) -> (d0)>, affine_map<(d0) -> (d0)>], iterator_types = ["parallel"]} ins(%20#1 : tensor<?xi32>) outs(%17 : tensor<?xi64>) {
    ^bb0(%in: i32, %out: i64):
      %42 = arith.extsi %in : i32 to i64
      linalg.yield %42 : i64
    } -> tensor<?xi64>
    %dim_9 = tensor.dim %21, %c0 : tensor<?xi64>
    %expanded_10 = tensor.expand_shape %21 [[0, 1]] output_shape [%dim_9, 1] : tensor<?xi64> into tensor<?x1xi64>
    %22 = linalg.fill ins(%cst_1 : f32) outs(%10 : tensor<?x9xf32>) -> tensor<?x9xf32>
    %23 = linalg.fill ins(%cst_1 : f32) outs(%12 : tensor<?xf32>) -> tensor<?xf32>
    %24:2 = iree_linalg_ext.scan {operandSegmentSizes = array<i32: 1, 2>} dimension(1) inclusive(true) ins(%7 : tensor<?x9xf32>) outs(%22, %23 : tensor<?x9xf32>, tensor<?xf32>) {
    ^bb0(%arg5: f32, %arg6: f32):
      %42 = arith.addf %arg5, %arg6 : f32
      iree_linalg_ext.yield %42 : f32
    } -> tensor<?x9xf32>, tensor<?xf32>
    %25 = tensor.empty() : tensor<2x2xi64>
    %26 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%cst_3 : tensor<2xi64>) outs(%25 : tensor<2x2xi64>) {
    ^bb0(%in: i64, %out: i64):
      linalg.yield %in : i64
    } -> tensor<2x2xi64>
    %27 = tensor.empty() : tensor<4x1xi64>
    %28 = linalg.fill ins(%c0_i64 : i64) outs(%27 : tensor<4x1xi64>) -> tensor<4x1xi64>
    %29 = tensor.empty() : tensor<4xf32>
    %30 = linalg.fill ins(%cst_1 : f32) outs(%29 : tensor<4xf32>) -> tensor<4xf32>
    %31:3 = linalg.generic {indexing_maps = [affine_map<(d0) -> (d0, 0)>, affine_map<(d0) -> (d0, 0)>, affine_map<(d0) -> (d0)>], iterator_types = ["parallel"]} outs(%28, %28, %30 : tensor<4x1xi64>, tensor<4x1xi64>, tensor<4xf32>) {
    ^bb0(%out: i64, %out_17: i64, %out_18: f32):
      %42 = linalg.index 0 : index
      %43 = arith.remsi %42, %c2 : index
      %44 = arith.divsi %42, %c2 : index
      %45 = arith.remsi %44, %c2 : index
      %extracted = tensor.extract %26[%45, %43] : tensor<2x2xi64>
      %extracted_19 = tensor.extract %3[%45, %43] : tensor<2x2xf32>
      %46 = arith.index_cast %43 : index to i64
      linalg.yield %extracted, %46, %extracted_19 : i64, i64, f32
    } -> (tensor<4x1xi64>, tensor<4x1xi64>, tensor<4xf32>)
    %32 = tensor.empty() : tensor<4x2xi64>
    %33 = linalg.fill ins(%c0_i64 : i64) outs(%32 : tensor<4x2xi64>) -> tensor<4x2xi64>
    %inserted_slice = tensor.insert_slice %31#0 into %33[0, 0] [4, 1] [1, 1] : tensor<4x1xi64> into tensor<4x2xi64>
    %inserted_slice_11 = tensor.insert_slice %31#1 into %inserted_slice[0, 1] [4, 1] [1, 1] : tensor<4x1xi64> into tensor<4x2xi64>
    %34 = iree_linalg_ext.scatter dimension_map = [0, 1] unique_indices(false) ins(%31#2, %inserted_slice_11 : tensor<4xf32>, tensor<4x2xi64>) outs(%2 : tensor<4x2xf32>) {
    ^bb0(%arg5: f32, %arg6: f32):
      iree_linalg_ext.yield %arg5 : f32
    } -> tensor<4x2xf32>
    %35:6 = hal.tensor.barrier join(%extracted_slice, %extracted_slice_7, %expanded, %expanded_10, %24#0, %34 : tensor<?x3xf32>, tensor<?x3xi64>, tensor<?x1xi64>, tensor<?x1xi64>, tensor<?x9xf32>, tensor<4x2xf32>) => %arg4 : !hal.fence
    %dim_12 = tensor.dim %35#0, %c0 : tensor<?x3xf32>
    %36 = hal.tensor.export %35#0 : tensor<?x3xf32>{%dim_12} -> !hal.buffer_view
    %dim_13 = tensor.dim %35#1, %c0 : tensor<?x3xi64>
    %37 = hal.tensor.export %35#1 : tensor<?x3xi64>{%dim_13} -> !hal.buffer_view
    %dim_14 = tensor.dim %35#2, %c0 : tensor<?x1xi64>
    %38 = hal.tensor.export %35#2 : tensor<?x1xi64>{%dim_14} -> !hal.buffer_view
    %dim_15 = tensor.dim %35#3, %c0 : tensor<?x1xi64>
    %39 = hal.tensor.export %35#3 : tensor<?x1xi64>{%dim_15} -> !hal.buffer_view
    %dim_16 = tensor.dim %35#4, %c0 : tensor<?x9xf32>
    %40 = hal.tensor.export %35#4 : tensor<?x9xf32>{%dim_16} -> !hal.buffer_view
    %41 = hal.tensor.export %35#5 : tensor<4x2xf32> -> !hal.buffer_view
    util.return %36, %37, %38, %39, %40, %41 : !hal.buffer_view, !hal.buffer_view, !hal.buffer_view, !hal.buffer_view, !hal.buffer_view, !hal.buffer_view
  }
  util.func public @graph(%arg0: !hal.buffer_view, %arg1: !hal.buffer_view, %arg2: !hal.buffer_view) -> (!hal.buffer_view, !hal.buffer_view, !hal.buffer_view, !hal.buffer_view, !hal.buffer_view, !hal.buffer_view) attributes {iree.abi.stub} {
    %0 = util.null : !hal.fence
    %c-1_i32 = arith.constant -1 : i32
    %c0 = arith.constant 0 : index
    %device_0 = hal.devices.get %c0 : !hal.device
    %fence = hal.fence.create device(%device_0 : !hal.device) flags("None") : !hal.fence
    %1:6 = util.call @graph$async(%arg0, %arg1, %arg2, %0, %fence) : (!hal.buffer_view, !hal.buffer_view, !hal.buffer_view, !hal.fence, !hal.fence) -> (!hal.buffer_view, !hal.buffer_view, !hal.buffer_view, !hal.buffer_view, !hal.buffer_view, !hal.buffer_view)
    %status = hal.fence.await until([%fence]) timeout_millis(%c-1_i32) flags("None") : i32
    util.return %1#0, %1#1, %1#2, %1#3, %1#4, %1#5 : !hal.buffer_view, !hal.buffer_view, !hal.buffer_view, !hal.buffer_view, !hal.buffer_view, !hal.buffer_view
  }
}