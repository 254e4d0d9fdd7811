// Each case is a file of its own for test_linalg.py, which compares accc with upstream MLIR.

// CASE channels_last
#all = affine_map<(n, h, w, c) -> (n, h, w, c)>
func.func @model(%x: tensor<1x5x5x2xf32>) -> tensor<1x3x3x2xf32> {
  %w = arith.constant dense_resource<filter> : tensor<2x1x2x2xf32>
  %bias = arith.constant dense<[0.5, -1.25e-1]> : tensor<2xf32>
  %zero = arith.constant 0.0 : f32
  %lowest = arith.constant 0xFF800000 : f32
  %padded = tensor.pad %x low[0, 1, 0, 0] high[0, 0, 0, 0] {
  ^bb0(%n: index, %h: index, %v: index, %c: index):
    tensor.yield %zero : f32
  } : tensor<1x5x5x2xf32> to tensor<1x6x5x2xf32>
  %empty = tensor.empty() : tensor<1x5x5x2xf32>
  %start = linalg.broadcast ins(%bias : tensor<2xf32>) outs(%empty : tensor<1x5x5x2xf32>) dimensions = [0, 1, 2]
  %y = linalg.conv_2d_nhwc_hwcf ins(%padded, %w : tensor<1x6x5x2xf32>, tensor<2x1x2x2xf32>)
      outs(%start : tensor<1x5x5x2xf32>) -> tensor<1x5x5x2xf32> loc("premi\C3\A8re"("net.py":3:1))
  %relu = linalg.generic {indexing_maps = [#all, #all], iterator_types = ["parallel", "parallel", "parallel", "parallel"]}
      ins(%y : tensor<1x5x5x2xf32>) outs(%empty : tensor<1x5x5x2xf32>) {
  ^bb0(%in: f32, %out: f32):
    %0 = arith.maxnumf %in, %zero : f32
    linalg.yield %0 : f32
  } -> tensor<1x5x5x2xf32>
  %edged = tensor.pad %relu low[0, 0, 0, 0] high[0, 1, 1, 0] {
  ^bb0(%n: index, %h: index, %v: index, %c: index):
    tensor.yield %lowest : f32
  } : tensor<1x5x5x2xf32> to tensor<1x6x6x2xf32>
  %window = tensor.empty() : tensor<2x2xf32>
  %small = tensor.splat %lowest : tensor<1x3x3x2xf32>
  %z = linalg.pooling_nhwc_max {strides = dense<2> : vector<2xi64>} ins(%edged, %window : tensor<1x6x6x2xf32>, tensor<2x2xf32>)
      outs(%small : tensor<1x3x3x2xf32>) -> tensor<1x3x3x2xf32>
  return %z : tensor<1x3x3x2xf32>
}
{-# dialect_resources: { builtin: {
  filter: "0x040000000000803F00000040000040C00000003F000080BF0000C03F0000803E000000C0"
} } #-}

// CASE short_forms
func.func @model(%a: tensor<2x3xf32>, %b: tensor<4x3xf32>, %c: tensor<2x4xf32>, %v: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %0 = linalg.matmul indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
      ins(%a, %b : tensor<2x3xf32>, tensor<4x3xf32>) outs(%c : tensor<2x4xf32>) -> tensor<2x4xf32>
  %e = tensor.empty() : tensor<2x4xf32>
  %1 = linalg.map { arith.subf } ins(%0, %0 : tensor<2x4xf32>, tensor<2x4xf32>) outs(%e : tensor<2x4xf32>)
  %2 = linalg.elementwise kind=#linalg.elementwise_kind<max_signed> ins(%0, %1 : tensor<2x4xf32>, tensor<2x4xf32>) outs(%e : tensor<2x4xf32>) -> tensor<2x4xf32>
  %3 = linalg.reduce { arith.mulf } ins(%2 : tensor<2x4xf32>) outs(%v : tensor<4xf32>) dimensions = [0]
  %4 = linalg.reduce ins(%b : tensor<4x3xf32>) outs(%3 : tensor<4xf32>) dimensions = [1] (%in: f32, %sum: f32) {
    %square = arith.mulf %in, %in : f32
    %more = arith.addf %square, %sum : f32
    linalg.yield %more : f32
  }
  return %3, %4 : tensor<4xf32>, tensor<4xf32>
}

// CASE argmax
func.func @model(%x: tensor<6x5xi8>, %best: tensor<6xi8>, %at: tensor<6xi32>) -> (tensor<6xi8>, tensor<6xi32>) {
  %0:2 = linalg.generic {
    indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i)>],
    iterator_types = ["parallel", "reduction"]
  } ins(%x : tensor<6x5xi8>) outs(%best, %at : tensor<6xi8>, tensor<6xi32>) {
  ^bb0(%in: i8, %top: i8, %where: i32):
    %j = linalg.index 1 : index
    %label = arith.index_cast %j : index to i32
    %higher = arith.cmpi sgt, %in, %top : i8
    %1 = arith.select %higher, %in, %top : i8
    %2 = arith.select %higher, %label, %where : i32
    linalg.yield %1, %2 : i8, i32
  } -> (tensor<6xi8>, tensor<6xi32>)
  return %0#0, %0#1 : tensor<6xi8>, tensor<6xi32>
}

// CASE odd_maps
func.func @model(%x: tensor<4x4xf32>, %v: tensor<9xf32>, %y: tensor<3x4xf32>) -> tensor<3x4xf32> {
  %0 = linalg.generic {
    indexing_maps = [affine_map<(i, j) -> (i, i)>, affine_map<(i, j) -> (8 - i * 2)>, affine_map<(i, j) -> ((i + j) floordiv 2)>, affine_map<(i, j) -> (j, i)>],
    iterator_types = ["parallel", "parallel"]
  } ins(%x, %v, %v : tensor<4x4xf32>, tensor<9xf32>, tensor<9xf32>) outs(%y : tensor<3x4xf32>) {
  ^bb0(%a: f32, %b: f32, %c: f32, %old: f32):
    %1 = math.fma %a, %b, %c : f32
    %2 = arith.cmpf ult, %1, %old : f32
    %3 = arith.uitofp %2 : i1 to f32
    %4 = arith.subf %1, %3 : f32
    linalg.yield %4 : f32
  } -> tensor<3x4xf32>
  return %0 : tensor<3x4xf32>
}

// CASE integers
func.func @model(%x: tensor<40xi8>) -> tensor<40xi8> {
  %e = tensor.empty() : tensor<40xi8>
  %0 = linalg.map ins(%x : tensor<40xi8>) outs(%e : tensor<40xi8>) (%in: i8, %out: i8) {
    %k = arith.constant -7 : i8
    %two = arith.constant 2 : i8
    %high = arith.constant 240 : i8
    %1 = arith.floordivsi %in, %k : i8
    %2 = arith.remsi %in, %k : i8
    %3 = arith.shrui %in, %two : i8
    %4 = arith.minui %in, %high : i8
    %5 = arith.cmpi ugt, %in, %high : i8
    %6 = arith.extsi %5 : i1 to i8
    %7 = arith.addi %1, %2 : i8
    %8 = arith.xori %3, %4 : i8
    %9 = arith.muli %7, %8 : i8
    %10 = arith.subi %9, %6 : i8
    linalg.yield %10 : i8
  }
  return %0 : tensor<40xi8>
}

// CASE slices_calls_and_loops
func.func private @twice(%x: tensor<2xf32>) -> tensor<2xf32> {
  %e = tensor.empty() : tensor<2xf32>
  %0 = linalg.add ins(%x, %x : tensor<2xf32>, tensor<2xf32>) outs(%e : tensor<2xf32>) -> tensor<2xf32>
  return %0 : tensor<2xf32>
}
func.func @model(%x: tensor<3x4xf32>, %y: tensor<3x5xf32>) -> tensor<27xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %rows = tensor.dim %x, %c0 : tensor<3x4xf32>
  %0 = scf.for %i = %c1 to %rows step %c1 iter_args(%into = %y) -> (tensor<3x5xf32>) {
    %row = tensor.extract_slice %x[%i, 1] [1, 2] [1, 2] : tensor<3x4xf32> to tensor<2xf32>
    %double = func.call @twice(%row) : (tensor<2xf32>) -> tensor<2xf32>
    %next = tensor.insert_slice %double into %into[%i, 1] [1, 2] [1, 3] : tensor<2xf32> into tensor<3x5xf32>
    scf.yield %next : tensor<3x5xf32>
  }
  %1 = tensor.concat dim(1) %0, %x : (tensor<3x5xf32>, tensor<3x4xf32>) -> tensor<3x9xf32>
  %2 = tensor.collapse_shape %1 [[0, 1]] : tensor<3x9xf32> into tensor<27xf32>
  return %2 : tensor<27xf32>
}

// CASE branches_and_leading_zeros
func.func @model(%x: tensor<40xi32>, %y: tensor<40xi8>) -> tensor<40xi32> {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0 : i32
  %counts = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>, affine_map<(i) -> (i)>], iterator_types = ["parallel"]} ins(%x, %y : tensor<40xi32>, tensor<40xi8>) outs(%x : tensor<40xi32>) {
  ^bb0(%a: i32, %b: i8, %out: i32):
    %wide = arith.cmpi sge, %a, %zero : i32
    %count = scf.if %wide -> (i32) {
      %n = math.ctlz %a : i32
      scf.yield %n : i32
    } else {
      %n = math.ctlz %b : i8
      %m = arith.extsi %n : i8 to i32
      scf.yield %m : i32
    }
    linalg.yield %count : i32
  } -> tensor<40xi32>
  %first = tensor.extract %x[%c0] : tensor<40xi32>
  %test = arith.cmpi sgt, %first, %zero : i32
  %result = scf.if %test -> (tensor<40xi32>) {
    scf.yield %counts : tensor<40xi32>
  } else {
    scf.yield %x : tensor<40xi32>
  }
  return %result : tensor<40xi32>
}
