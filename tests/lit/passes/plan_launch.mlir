// RUN: accc-opt %s --seed-weights -p convert-nn-to-looptree,looptree-pack-operands,looptree-tile-gpu,cuda-specialise-warps,cuda-plan-launch | filecheck %s

func.func @main(%x: tensor<65536x256xf16>) -> tensor<65536x256xf16> {
  %w = nn.weight "matrix" : tensor<256x256xf16>
  %y = nn.matmul %x by %w in f32 : tensor<65536x256xf16>
  func.return %y : tensor<65536x256xf16>
}

// Four stages of 256 and 128 rows of 128 bytes, and then the barriers.
// CHECK: cuda.launch blocks 132 shared 196864
// CHECK: cuda.pipeline stages 4 barriers 196608
// CHECK: %a_tile = cuda.shared over [g, t, m, k] at 0 layout swizzle128 stride 49152
// CHECK: %b_tile = cuda.shared over [g, t, n, k] at 32768 layout swizzle128 stride 49152
