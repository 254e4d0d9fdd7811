// RUN: accc-opt %s -p 'accel-place-buffers{capacity=256 accumulator_buffer=32 bank=32}' | filecheck %s
// RUN: accc-opt %s -p 'accel-place-buffers{capacity=256}' --verify-diagnostics | filecheck %s --check-prefix=NONE
// RUN: accc-opt %s -p 'accel-place-buffers{capacity=256 accumulator_buffer=8}' --verify-diagnostics | filecheck %s --check-prefix=FULL

func.func @main(%x: tensor<4x6xf32>) -> tensor<4xf32> {
  %y = looptree.nest [i = 4] reduce [k = 6] : tensor<4xf32> {
    %a = looptree.view %x as [4, 6] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    %acc = accel.buffer like %out in accumulators : !looptree.tile<f32>
    accel.invoke fill value 0.0 into %acc
    looptree.for k step 3 as pipelined stages 2 {
      %t = accel.buffer like %a : !looptree.tile<f32>
      accel.dma %a to %t
      accel.invoke reduce by add %t into %acc
    }
    accel.dma %acc to %out
  } loc("sum")
  func.return %y : tensor<4xf32>
}

// Each copy of the double buffer has 48 bytes, and takes two banks.
// CHECK: %acc = accel.buffer like %out in accumulators at 0 :
// CHECK: %t = accel.buffer like %a at 0 and 64 :

// NONE: in 'sum': the chip has no memory for accumulators
// FULL: in 'sum': the buffers in accumulators take 16 bytes, and 8 are free
