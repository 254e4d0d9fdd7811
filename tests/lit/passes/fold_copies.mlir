// RUN: accc-opt %s -p convert-nn-to-looptree,accel-fold-copies | filecheck %s

func.func @main(%a: tensor<4x6xf32>, %b: tensor<5x6xf32>) -> tensor<5x4xf32> {
  %turned = nn.transpose %b [1, 0] : tensor<6x5xf32>
  %y = nn.matmul %a by %turned in f32 : tensor<4x5xf32>
  %z = nn.transpose %y [1, 0] : tensor<5x4xf32>
  func.return %z : tensor<5x4xf32>
}

// CHECK-NOT: "transpose"
// CHECK:     looptree.view %b as [5, 6] at [n, k]
// CHECK:     looptree.output 0 as [5, 4] at [n, m]
// CHECK-NOT: "transpose"
