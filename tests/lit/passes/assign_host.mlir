// RUN: accc-opt %s -p 'nn-assign-host{ops=matmul},convert-nn-to-looptree' | filecheck %s

func.func @main(%x: tensor<4x4xf32>) -> tensor<16xf32> {
  %y = nn.transpose %x [1, 0] : tensor<4x4xf32>
  %z = nn.matmul %y by %x in f32 : tensor<4x4xf32>
  %flat = nn.reshape %z : tensor<16xf32>
  func.return %flat : tensor<16xf32>
}

// CHECK:      nn.transpose %x [1, 0] attributes {accc.host = "the accelerator has no transpose"}
// CHECK-NEXT: %z = looptree.nest
// CHECK:      nn.reshape %z : tensor<16xf32>
