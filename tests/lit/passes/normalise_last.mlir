// RUN: accc-opt %s -p nn-decompose,nn-normalise-last | filecheck %s

func.func @main(%scores: tensor<4x8xf32>, %values: tensor<8x2xf32>) -> tensor<4x2xf32> {
  %shares = nn.softmax %scores axis 1 : tensor<4x8xf32>
  %mixed = nn.matmul %shares by %values in f32 : tensor<4x2xf32>
  func.return %mixed : tensor<4x2xf32>
}

// CHECK:      nn.scalar exp
// CHECK:      %[[SUMS:.*]] = nn.reduce add %[[POWERS:[0-9]+]]
// CHECK-NEXT: %[[MIXED:.*]] = nn.matmul %[[POWERS]] by %values
// CHECK-NEXT: nn.elementwise %[[MIXED]], %[[SUMS]]
// CHECK:      nn.scalar div
