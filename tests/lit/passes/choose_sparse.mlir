// RUN: accc-opt %s -p 'nn-simplify,convert-nn-to-looptree,looptree-choose-sparse{sparse=blocked}' --seed-weights | filecheck %s
// RUN: accc-opt %s -p 'looptree-choose-sparse{sparse=always}' --verify-diagnostics | filecheck %s --check-prefix=BAD

func.func @main(%x: tensor<64x32xf32>) -> (tensor<64x16xf32>, tensor<64x16xf32>) {
  %w = nn.weight "matrix" : tensor<32x16xf32>
  %few = nn.weight "few" : tensor<8x16xf32>
  %pruned = nn.pad %few pads [0, 0, 24, 0] fill 0.0 : tensor<32x16xf32>
  %y = nn.matmul %x by %w in f32 : tensor<64x16xf32>
  %z = nn.matmul %x by %pruned in f32 : tensor<64x16xf32>
  func.return %y, %z : tensor<64x16xf32>, tensor<64x16xf32>
}

// A layer without zeros stays dense, whatever is asked for.
// CHECK: %y = looptree.nest [m = 64, n = 16] reduce [k = 32] attributes {accc.op = "matmul", accc.macs = 32768 : i64} :
// CHECK: %z = looptree.nest {{.*}} accc.sparsity = {{.*}}kernel = "blocked"{{.*}}nonzeros = 128

// BAD: sparse: expected one of auto, never, tiled, blocked
