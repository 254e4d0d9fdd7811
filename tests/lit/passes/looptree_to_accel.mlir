// RUN: %cases -p convert-looptree-to-accel | filecheck %s

func.func @main(%x: tensor<4x6xf32>) -> tensor<4xf32> {
  %y = looptree.nest [i = 4] reduce [k = 6] : tensor<4xf32> {
    %a = looptree.view %x as [4, 6] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    looptree.for k step 2 {
      %acc = looptree.buffer like %out in scratchpad : !looptree.tile<f32>
      looptree.accumulate %acc from 0.0 {
        %t = looptree.buffer like %a in scratchpad : !looptree.tile<f32>
        looptree.copy %a to %t
        looptree.contract %t, %t into %acc
      } then {
        looptree.copy %acc to %out
      }
    }
  }
  func.return %y : tensor<4xf32>
}

// The accumulator is declared inside a loop of the reduction, so its partial sums spill.
// CHECK:      %partials = accel.partials like %out
// CHECK-NEXT: looptree.for k step 2 {
// CHECK-NEXT:   %acc = accel.buffer like %out
// CHECK-NEXT:   accel.when not_first {
// CHECK-NEXT:     accel.dma %partials to %acc
// CHECK:        accel.dma %a to %t
// CHECK-NEXT:   accel.invoke mac value 0.0 %t, %t into %acc
// CHECK-NEXT:   accel.when not_last {
// CHECK-NEXT:     accel.dma %acc to %partials
// CHECK:        accel.when last {
// CHECK-NEXT:     accel.dma %acc to %out

// -----

// CHECK: the accelerator cannot run this looptree.for; it has sequential loops
looptree.nest [i = 4] {
  looptree.for i step 1 as grid {
  }
}
