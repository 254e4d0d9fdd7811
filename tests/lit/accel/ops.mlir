// RUN: %roundtrip

func.func @main(%x: tensor<4x6xf32>) -> tensor<4xf32> {
  %held = accel.fetch %x : tensor<4x6xf32, #accel.at<0>>
  // CHECK: %held = accel.fetch %x : tensor<4x6xf32, #accel.at<0>>
  %y = looptree.nest [i = 4] reduce [k = 6] : tensor<4xf32, #accel.at<96>> {
    %a = looptree.view %held as [4, 6] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    %partials = accel.partials like %out : !looptree.tile<f32>
    // CHECK: %partials = accel.partials like %out : !looptree.tile<f32>
    looptree.for k step 3 {
      %acc = accel.buffer like %out at 112 : !looptree.tile<f32>
      // CHECK: %acc = accel.buffer like %out at 112 : !looptree.tile<f32>
      accel.when first {
        accel.invoke fill value 0.0 into %acc
      }
      // CHECK-NEXT: accel.when first {
      // CHECK-NEXT:   accel.invoke fill value 0.0 into %acc
      accel.when not_first {
        accel.dma %partials to %acc
      }
      // CHECK: accel.dma %partials to %acc
      accel.invoke mac %a, %a into %acc
      // CHECK: accel.invoke mac %a, %a into %acc
      accel.invoke reduce by add %a into %acc
      // CHECK-NEXT: accel.invoke reduce by add %a into %acc
      accel.dma %acc to %partials
      accel.invoke vector %acc into %out {
      ^bb0(%v: f32):
        nn.yield %v
      }
      // CHECK: accel.invoke vector %acc into %out {
    }
  }
  %saved = accel.spill %y : tensor<4xf32>
  // CHECK: %saved = accel.spill %y : tensor<4xf32>
  func.return %saved : tensor<4xf32>
}
