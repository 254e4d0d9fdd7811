// RUN: accc-opt %s -p convert-nn-to-looptree,looptree-pack-operands,looptree-pad-results --seed-weights | filecheck %s

func.func @main(%x: tensor<3x8xf32>) -> tensor<3x8xf32> {
  %v = nn.weight "squeeze" : tensor<8x6xf32>
  %w = nn.weight "excite" : tensor<6x8xf32>
  %narrow = nn.matmul %x by %v in f32 : tensor<3x6xf32>
  %y = nn.matmul %narrow by %w in f32 : tensor<3x8xf32>
  func.return %y : tensor<3x8xf32>
}

// Six channels are not whole chunks of 16 bytes.
// CHECK:     looptree.nest [m = 3, n = 8] reduce [k = 8]
// CHECK:     nn.scalar select
// CHECK-NOT: "pack"
// CHECK:     looptree.nest [m = 3, n = 8] reduce [k = 8]
