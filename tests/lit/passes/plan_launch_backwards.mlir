// RUN: accc-opt %s --seed-weights -p convert-nn-to-looptree,looptree-pack-operands,looptree-tile-gpu,cuda-specialise-warps,cuda-plan-launch | filecheck %s

func.func @main(%x: tensor<65536x256xf16>) -> tensor<65536x256xf16> {
  %w = nn.weight "matrix" : tensor<256x256xf16>
  %a = nn.matmul %x by %w in f32 : tensor<65536x256xf16>
  %b = nn.matmul %a by %w in f32 : tensor<65536x256xf16>
  %c = nn.matmul %b by %w in f32 : tensor<65536x256xf16>
  func.return %c : tensor<65536x256xf16>
}

// Each kernel starts where the one before it ended.
// CHECK: cuda.launch blocks 132 shared {{[0-9]+$}}
// CHECK: cuda.launch blocks 132 shared {{[0-9]+}} backwards
// CHECK: cuda.launch blocks 132 shared {{[0-9]+$}}
