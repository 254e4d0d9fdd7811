// RUN: accc-opt %s -p nn-split-sums --seed-weights --split-input-file | filecheck %s

func.func @main(%x: tensor<2x8192xf32>) -> tensor<2x1xf32> {
  %y = nn.reduce add %x axes [1] in f32 : tensor<2x1xf32>
  func.return %y : tensor<2x1xf32>
}

// CHECK: nn.reduce add {{.*}} : tensor<2x16x1x1xf32>
// CHECK: nn.reduce add {{.*}} : tensor<2x1xf32>

// -----

// A maximum loses nothing, however long it is.
func.func @main(%x: tensor<2x8192xf32>) -> tensor<2x1xf32> {
  %y = nn.reduce max %x axes [1] in f32 : tensor<2x1xf32>
  func.return %y : tensor<2x1xf32>
}

// CHECK:      %y = nn.reduce max %x
// CHECK-NEXT: func.return %y
