// RUN: accc-opt %s -p convert-nn-to-looptree,looptree-concatenate-in-place --seed-weights | filecheck %s

func.func @main(%x: tensor<6x4xf32>) -> (tensor<6x12xf32>, tensor<6x1xf32>) {
  %w = nn.weight "matrix" : tensor<4x8xf32>
  %y = nn.matmul %x by %w in f32 : tensor<6x8xf32>
  %both = nn.concat %x, %y axis 1 : tensor<6x12xf32>
  %sums = nn.reduce add %y axes [1] in f32 : tensor<6x1xf32>
  func.return %both, %sums : tensor<6x12xf32>, tensor<6x1xf32>
}

// The product writes its columns, and is read there. An input has to be copied.
// CHECK:      [[Y:%\w+]] = looptree.nest [m = 6, n = 8]
// CHECK:      looptree.output 0 as [6, 12] at [m, n + 4]
// CHECK:      [[X:%\w+]] = looptree.nest [d0 = 6, d1 = 4]
// CHECK:      looptree.output 0 as [6, 12] at [d0, d1]
// CHECK:      %both = looptree.join [[X]], [[Y]] : tensor<6x12xf32>
// CHECK:      looptree.view [[Y]] as [6, 12] at [d0, r1 + 4]
