// RUN: accc-opt %s --split-input-file --verify-diagnostics | filecheck %s

func.func @main(%x: tensor<4x16xf32>) -> tensor<2x16xf32> {
  %y = accel.call pool_rows %x options {function = "max", rounds = 1} : tensor<2x16xf32>
  func.return %y : tensor<2x16xf32>
}
// CHECK: %y = accel.call pool_rows %x options {function = "max", rounds = 1 : i64} : tensor<2x16xf32>

// -----

func.func @main(%x: tensor<4x16xf32>, %w: tensor<8x32xf32>, %b: tensor<8xf32>) {
  %y = accel.call linear %x, %w, %b options {relu = false} : tensor<4x8xf32>
  func.return
}
// CHECK: the inputs of linear are both 16 and 32

// -----

func.func @main(%x: tensor<4xf32>) {
  %y = accel.encode %x to "fixed16.7" : tensor<4xi8>
  func.return
}
// CHECK: accel.encode converts between floats and int16
