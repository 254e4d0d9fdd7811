// RUN: accc-opt %s -p 'convert-nn-to-looptree,looptree-choose-sparse{sparse=blocked}' --seed-weights | filecheck %s
// RUN: accc-opt %s -p 'looptree-choose-sparse{sparse=always}' --verify-diagnostics | filecheck %s --check-prefix=BAD

func.func @main(%x: tensor<64x32xf32>) -> tensor<64x16xf32> {
  %w = nn.weight "matrix" : tensor<32x16xf32>
  %y = nn.matmul %x by %w in f32 : tensor<64x16xf32>
  func.return %y : tensor<64x16xf32>
}

// Seeded weights have no zeros, so the layer stays dense whatever is asked for.
// CHECK:     looptree.nest [m = 64, n = 16] reduce [k = 32]
// CHECK-NOT: accc.sparsity

// BAD: sparse: expected one of auto, never, tiled, blocked
