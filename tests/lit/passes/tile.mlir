// RUN: %cases -p looptree-tile | filecheck %s

func.func @main(%x: tensor<20xf32>) -> tensor<20xf32> {
  %y = looptree.nest [p = 20] reduce [r = 3] space 48 : tensor<20xf32> {
    %a = looptree.view %x as [20] at [p + r - 1] fill -inf : !looptree.tile<f32>
    %out = looptree.output 0 as [20] at [p] : !looptree.tile<f32>
    %acc = looptree.buffer over [p] in unplaced : !looptree.tile<f32>
    looptree.accumulate %acc from -inf {
      looptree.reduce max %a into %acc
    } then {
      looptree.map %acc into %out {
      ^bb0(%v: f32):
        nn.yield %v
      }
    }
  }
  func.return %y : tensor<20xf32>
}

// Every tile size loads each sample once, so the largest that fits is taken: 7 + 5 elements.
// CHECK:      looptree.for p step 5 {
// CHECK-NEXT:   %a_tile = looptree.buffer like %a in scratchpad circular
// CHECK-NEXT:   looptree.copy %a to %a_tile
// CHECK-NEXT:   %acc = looptree.buffer like %out in scratchpad
// CHECK-NEXT:   looptree.accumulate %acc from -inf {
// CHECK-NEXT:     looptree.reduce max %a_tile into %acc
// CHECK-NEXT:   } then {
// CHECK-NEXT:     looptree.copy %acc to %out

// -----

// CHECK: no tiling fits 7 bytes
func.func @main(%x: tensor<20xf32>) -> tensor<20xf32> {
  %y = looptree.nest [p = 20] space 7 : tensor<20xf32> {
    %a = looptree.view %x as [20] at [p] : !looptree.tile<f32>
    %out = looptree.output 0 as [20] at [p] : !looptree.tile<f32>
    looptree.map %a into %out {
    ^bb0(%v: f32):
      nn.yield %v
    }
  }
  func.return %y : tensor<20xf32>
}
