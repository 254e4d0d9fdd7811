// RUN: accc-opt %s --seed-weights -p 'nn-narrow-weights{bits=4 block=32}' | filecheck %s
// RUN: accc-opt %s --seed-weights -p 'nn-narrow-weights,convert-nn-to-looptree,looptree-narrow-records' | accc-opt | filecheck %s --check-prefix=RECORDS

func.func @main(%x: tensor<2x64xf32>) -> tensor<2x8xf32> {
  %w = nn.weight "matrix" : tensor<64x8xf32>
  %y = nn.matmul %x by %w in f32 : tensor<2x8xf32>
  func.return %y : tensor<2x8xf32>
}

// CHECK: [[W:%.*]] = nn.dequantize {{.*}} bits 4 axis 0 blocks [32, 1] {{.*}} : tensor<64x8xf32>
// CHECK: nn.matmul %x by [[W]]

// RECORDS: looptree.nest [m = 2, n = 8] reduce [k = 2, code = 32, byte = 18]
// RECORDS: as [2, 64] at [m, k * 32 + code]
// RECORDS: as [8, 36] at [n, k * 18 + byte] : !looptree.tile<ui8>
// RECORDS: widens 32 x 4 to float32 scale float16 from 0.0
