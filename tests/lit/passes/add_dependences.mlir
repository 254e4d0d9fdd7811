// RUN: accc-opt %s -p accel-add-dependences | filecheck %s

func.func @main(%x: tensor<4x6xf32>) -> tensor<4xf32> {
  %y = looptree.nest [i = 4] reduce [k = 6] : tensor<4xf32, #accel.at<200>> {
    %a = looptree.view %x as [4, 6] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    looptree.for k step 2 {
      %t = accel.buffer like %a double at 0 and 32 : !looptree.tile<f32>
      accel.dma %a to %t
      %u = accel.buffer like %a at 64 : !looptree.tile<f32>
      accel.dma %a to %u
      accel.invoke mac value 0.0 %t, %u into %out
    }
  }
  %z = accel.spill %y : tensor<4xf32>
  func.return %z : tensor<4xf32>
}

// A double buffer is free again one visit sooner than a single one.
// CHECK: accel.dma %a to %t as load1 lagging [mac3]
// CHECK: accel.dma %a to %u as load2 after [mac3]
// CHECK: into %out as mac3 after [load1, load2]
// CHECK: accel.spill %y as store4 after [load1, load2, mac3]
