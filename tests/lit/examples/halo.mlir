// RUN: %roundtrip
// A 3-tap filter over 10 samples in ragged tiles of 4. The circular buffer keeps the two samples
// that neighbouring tiles share, and the padding is made on chip, so each sample is loaded once.

builtin.module attributes {accc.stage = "looptree"} {
  func.func @main(%samples: tensor<10xf32>, %taps: tensor<3xf32>) -> tensor<10xf32> {
    %y = looptree.nest [p = 10] reduce [r = 3] : tensor<10xf32> {
      %x = looptree.view %samples as [10] at [p + r - 1] fill 0.0 : !looptree.tile<f32>
      %w = looptree.view %taps as [3] at [r] : !looptree.tile<f32>
      %out = looptree.output 0 as [10] at [p] : !looptree.tile<f32>
      %filter = looptree.buffer like %w in scratchpad : !looptree.tile<f32>
      looptree.copy %w to %filter
      looptree.for p step 4 {
        %window = looptree.buffer like %x in scratchpad circular : !looptree.tile<f32>
        looptree.copy %x to %window
        %acc = looptree.buffer like %out in scratchpad : !looptree.tile<f32>
        looptree.accumulate %acc from 0.0 {
          looptree.contract %window, %filter into %acc
        } then {
          looptree.copy %acc to %out
        }
      }
    }
    func.return %y : tensor<10xf32>
  }
}

// CHECK: at [p + r - 1] fill 0.0
// CHECK: %window = looptree.buffer like %x in scratchpad circular
