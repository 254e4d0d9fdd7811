// RUN: accc-opt %s -p convert-nn-to-looptree,looptree-pack-operands,looptree-tile-gpu --seed-weights | filecheck %s
// RUN: accc-opt %s -p 'convert-nn-to-looptree,looptree-pack-operands,looptree-tile-gpu{arch=sm_80}' --seed-weights | filecheck %s --check-prefix=AMPERE
// RUN: accc-opt %s -p 'looptree-tile-gpu{arch=sm_75}' --verify-diagnostics | filecheck %s --check-prefix=OLD

func.func @main(%x: tensor<16x16384xf16>) -> (tensor<64x16xf16>, tensor<16x1xf16>) {
  %w = nn.weight "matrix" : tensor<16384x64xf16>
  %y = nn.matmul %x by %w in f32 : tensor<16x64xf16>
  %z = nn.transpose %y [1, 0] : tensor<64x16xf16>
  %top = nn.reduce max %y axes [1] in f16 : tensor<16x1xf16>
  func.return %z, %top : tensor<64x16xf16>, tensor<16x1xf16>
}

// Few rows and a long reduction: the reduction is split over the grid.
// CHECK:      looptree.nest [g = 1, m = 16, n = 64] reduce [t = 1, k = 16384] threads
// CHECK:      looptree.for m step {{.*}} as grid
// CHECK-NEXT: looptree.for n step {{.*}} as grid
// CHECK-NEXT: looptree.for k step {{.*}} as grid
// CHECK:      looptree.for k step 64 as pipelined stages
// CHECK:      looptree.copy %a to %a_tile async
// CHECK:      looptree.contract %a_tile, %b_tile into %acc on wgmma_tma

// A transposition goes through a window in registers.
// CHECK:      looptree.nest [i = {{.*}}] threads 128
// CHECK:      looptree.for i step 1 as thread
// CHECK-NEXT: looptree.buffer like %{{.*}} in registers

// The lanes of a warp share a row.
// CHECK:      looptree.nest [i = 16] reduce [r = 64] threads 128
// CHECK:      looptree.for i step 1 as thread
// CHECK:      looptree.for r step {{.*}} as thread

// AMPERE:      looptree.for n step {{.*}} as grid
// AMPERE-NEXT: %acc = looptree.buffer
// AMPERE:      into %acc on mma

// OLD: arch=sm_75, multiprocessors=132: expected auto, or sm_80 or later
