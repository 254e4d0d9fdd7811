// RUN: accc-opt %s -p 'convert-nn-to-looptree,looptree-tile-opencl{kind=cpu lanes=8 units=2}' --seed-weights | filecheck %s --check-prefixes=CHECK,CPU
// RUN: accc-opt %s -p 'looptree-tile-opencl{kind=fpga}' --verify-diagnostics | filecheck %s --check-prefix=BAD

func.func @main(%x: tensor<96x64xf32>) -> tensor<96x64xf32> {
  %w = nn.weight "matrix" : tensor<64x64xf32>
  %y = nn.matmul %x by %w in f32 : tensor<96x64xf32>
  %z = nn.matmul %y by %w in f32 attributes {accc.config = {group_m = 8, group_n = 4, item_m = 2, item_n = 4, vector = 4, local = 16, unroll = 4}} : tensor<96x64xf32>
  func.return %z : tensor<96x64xf32>
}

// Without a configuration, a CPU gets one work-item with a tile in its vector registers.
// CPU:      looptree.nest [g = 1, m = 96, n = 64] reduce [k = 64] threads 1
// CPU:      looptree.view {{.*}} as [4, 64, 16] at [n floordiv 16, k, n mod 16]
// CPU-NOT:  in shared

// The sums outlive the barriers.
// CHECK:      threads 32
// CHECK:      looptree.for n step 16 as grid
// CHECK-NEXT: looptree.for m step 16 as grid
// CHECK-NEXT: looptree.buffer over [g, m, n] in registers
// CHECK:      looptree.for k step 16 {
// CHECK-NEXT: looptree.buffer over [g, k, m] in shared
// CHECK:      looptree.buffer over [g, k, n] in shared
// CHECK:      looptree.barrier
// CHECK-NEXT: looptree.for m step 2 as thread
// CHECK-NEXT: looptree.for n step 4 as thread
// CHECK-NEXT: looptree.for k step 4 {
// CHECK-NEXT: looptree.for k step 1 as unrolled
// CHECK:      looptree.contract
// CHECK:      looptree.barrier

// BAD: kind must be gpu or cpu
