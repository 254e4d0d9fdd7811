// RUN: accc-opt %s -p convert-nn-to-looptree,looptree-pack-operands,looptree-tile-gpu --seed-weights | filecheck %s
// RUN: accc-opt %s -p 'convert-nn-to-looptree,looptree-pack-operands,looptree-tile-gpu{arch=sm_80}' --seed-weights | filecheck %s --check-prefix=AMPERE
// RUN: accc-opt %s -p 'looptree-tile-gpu{arch=sm_75}' --verify-diagnostics | filecheck %s --check-prefix=OLD

func.func @main(%x: tensor<16x4096xf16>) -> tensor<64x16xf16> {
  %w = nn.weight "matrix" : tensor<4096x64xf16>
  %y = nn.matmul %x by %w in f32 : tensor<16x64xf16>
  %z = nn.transpose %y [1, 0] : tensor<64x16xf16>
  func.return %z : tensor<64x16xf16>
}

// Few rows and a long reduction: the reduction is split over the grid.
// CHECK:      looptree.nest [m = 16, n = 64] reduce [k = 4096] threads
// CHECK:      looptree.for m step {{.*}} as grid
// CHECK-NEXT: looptree.for n step {{.*}} as grid
// CHECK-NEXT: looptree.for k step {{.*}} as grid
// CHECK:      looptree.for k step 64 as pipelined stages
// CHECK:      looptree.copy %a to %a_tile async
// CHECK:      looptree.contract %a_tile, %b_tile into %acc on wgmma

// CHECK:      looptree.nest [i = 1024] threads 128
// CHECK-NEXT: looptree.view %y as [16, 64] at [i mod 16, i floordiv 16]
// CHECK:      looptree.for i step 1024 as grid
// CHECK-NEXT: looptree.for i step 8 as thread

// AMPERE:      looptree.for n step {{.*}} as grid
// AMPERE-NEXT: %acc = looptree.buffer
// AMPERE:      into %acc on mma

// OLD: arch: expected sm_80 or later
