// RUN: accc-opt %s -p convert-nn-to-looptree,looptree-fuse-epilogues --seed-weights | filecheck %s

func.func @main(%x: tensor<6x4xf32>, %skip: tensor<2x3x8xf32>) -> tensor<2x3x8xf32> {
  %w = nn.weight "matrix" : tensor<4x8xf32>
  %y = nn.matmul %x by %w in f32 : tensor<6x8xf32>
  %batches = nn.reshape %y : tensor<2x3x8xf32>
  %sum = nn.elementwise %batches, %skip : tensor<2x3x8xf32> {
  ^bb0(%a: f32, %b: f32):
    %c = nn.scalar add %a, %b : f32
    nn.yield %c
  }
  func.return %sum : tensor<2x3x8xf32>
}

// CHECK:      looptree.nest [m = 6, n = 8] reduce [k = 4]
// CHECK-SAME: tensor<2x3x8xf32>
// CHECK:      looptree.view %skip as [6, 8] at [m, n]
// CHECK:      nn.scalar add
// CHECK-NOT:  looptree.nest
