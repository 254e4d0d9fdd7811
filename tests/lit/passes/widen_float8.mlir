// RUN: accc-opt %s -p nn-widen-float8 | filecheck %s
// RUN: accc-opt %s -p 'nn-widen-float8{multiplies=true}' | filecheck %s --check-prefix=KEPT

func.func @main(%x: tensor<4x4xf8E4M3FN>) -> (tensor<4x4xf32>, tensor<16xf8E4M3FN>) {
  %y = nn.matmul %x by %x in f32 : tensor<4x4xf32>
  %z = nn.reshape %x : tensor<16xf8E4M3FN>
  func.return %y, %z : tensor<4x4xf32>, tensor<16xf8E4M3FN>
}

// CHECK: func.func @main(%x: tensor<4x4xf16>) -> (tensor<4x4xf32>, tensor<16xf16>)
// KEPT: func.func @main(%x: tensor<4x4xf8E4M3FN>) -> (tensor<4x4xf32>, tensor<16xf16>)
