// RUN: accc-opt %s -p cuda-distribute | filecheck %s

func.func @main(%x: tensor<8x6xf32>) -> tensor<6x8xf32> {
  %y = looptree.nest [m = 8, n = 6] : tensor<6x8xf32> {
    %in = looptree.view %x as [8, 6] at [m, n] : !looptree.tile<f32>
    %out = looptree.output 0 as [6, 8] at [n, m] : !looptree.tile<f32>
    %tile = looptree.buffer over [m, n] in shared : !looptree.tile<f32>
    looptree.copy %in to %tile
    looptree.copy %tile to %out
  }
  func.return %y : tensor<6x8xf32>
}

// Neighbouring threads write neighbouring elements of each target.
// CHECK:      looptree.nest [m = 8, n = 6] threads 128
// CHECK:      looptree.for m step 1 as thread {
// CHECK-NEXT:   looptree.for n step 1 as thread {
// CHECK-NEXT:     looptree.copy %in to %tile
// CHECK:      looptree.barrier
// CHECK-NEXT: looptree.for n step 1 as thread {
// CHECK-NEXT:   looptree.for m step 1 as thread {
// CHECK-NEXT:     looptree.copy %tile to %out
