// RUN: accc-opt %s -p convert-nn-to-looptree,looptree-fold-transposes --seed-weights | filecheck %s

func.func @main(%x: tensor<6x4xf32>, %kept: tensor<2x3xf32>) -> (tensor<5x4xf32>, tensor<3x2xf32>) {
  %w = nn.weight "matrix" : tensor<6x5xf32>
  %in = nn.transpose %x [1, 0] : tensor<4x6xf32>
  %y = nn.matmul %in by %w in f32 : tensor<4x5xf32>
  %out = nn.transpose %y [1, 0] : tensor<5x4xf32>
  %alone = nn.transpose %kept [1, 0] : tensor<3x2xf32>
  func.return %out, %alone : tensor<5x4xf32>, tensor<3x2xf32>
}

// The product reads and writes transposed. A copy from an input to an output has to stay.
// CHECK:      looptree.nest [m = 4, n = 5] reduce [k = 6]
// CHECK-NEXT: looptree.view %x as [6, 4] at [k, m]
// CHECK:      looptree.output 0 as [5, 4] at [n, m]
// CHECK:      looptree.nest [d0 = 3, d1 = 2]
// CHECK-NEXT: looptree.view %kept
// CHECK-NOT:  looptree.nest
