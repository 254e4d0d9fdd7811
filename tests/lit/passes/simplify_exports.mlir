// RUN: accc-opt %s -p nn-simplify | filecheck %s

func.func @main(%x: tensor<2x3x4xf32>) -> tensor<4x4x3xi8> {
  %a = nn.transpose %x [1, 0, 2] : tensor<3x2x4xf32>
  %b = nn.transpose %a [1, 2, 0] : tensor<2x4x3xf32>
  %same = nn.elementwise %b : tensor<2x4x3xf32> {
  ^bb0(%v: f32):
    %one = nn.literal 1.0 : f32
    %product = nn.scalar mul %v, %one : f32
    nn.yield %product
  }
  %joined = nn.concat %same, %b axis 0 : tensor<4x4x3xf32>
  %bytes = nn.elementwise %joined : tensor<4x4x3xi8> {
  ^bb0(%v: f32):
    %byte = nn.scalar cast %v : i8
    nn.yield %byte
  }
  func.return %bytes : tensor<4x4x3xi8>
}

// CHECK:     nn.transpose %x [0, 2, 1]
// CHECK-NOT: nn.transpose
// CHECK-NOT: nn.scalar mul
// CHECK:     nn.elementwise {{.*}} : tensor<2x4x3xi8>
// CHECK:     nn.concat {{.*}} axis 0 : tensor<4x4x3xi8>
