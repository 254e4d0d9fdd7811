// RUN: accc-opt %s -p 'accel-place-buffers{capacity=150}' | filecheck %s
// RUN: accc-opt %s -p 'accel-place-buffers{capacity=160}' | filecheck %s --check-prefix=APART
// RUN: accc-opt %s -p 'accel-place-buffers{capacity=140}' --verify-diagnostics | filecheck %s --check-prefix=FULL
// RUN: accc-opt %s -p 'accel-place-buffers{capacity=64}' --verify-diagnostics | filecheck %s --check-prefix=OUTSIDE

func.func @main(%x: tensor<4x6xf32>) -> tensor<4xf32> {
  %held = accel.fetch %x : tensor<4x6xf32, #accel.at<0>>
  %y = looptree.nest [i = 4] reduce [k = 6] : tensor<4xf32> {
    %a = looptree.view %held as [4, 6] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    %acc = accel.buffer like %out : !looptree.tile<f32>
    accel.invoke fill value 0.0 into %acc
    looptree.for k step 2 {
      %t = accel.buffer like %a : !looptree.tile<f32>
      accel.dma %a to %t
      accel.invoke reduce by add %t into %acc
    }
    %copy = accel.buffer like %out : !looptree.tile<f32>
    accel.dma %acc to %copy
    accel.dma %copy to %out
  } loc("sum")
  func.return %y : tensor<4xf32>
}

// CHECK: %acc = accel.buffer like %out at 96
// CHECK: %t = accel.buffer like %a at 112
// CHECK: %copy = accel.buffer like %out at 112

// APART: %copy = accel.buffer like %out at 144

// FULL: in 'sum': the buffers take 48 bytes, and 44 are free; use smaller tiles
// OUTSIDE: the tensor at 0 ends at byte 96, but has room up to 64 only
