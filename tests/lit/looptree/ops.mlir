// RUN: %roundtrip

func.func @main(%x: tensor<6x8xf16>) -> tensor<6x6xf32> {
  %y = looptree.nest [m = 6, n = 6] reduce [k = 8] threads 128 menu [resident [] space [8, 16] traffic [90, 70]] space 64 : tensor<6x6xf32> {
    %a = looptree.view %x as [6, 2, 4] at [m, k floordiv 4, k mod 4] : !looptree.tile<f16>
    %b = looptree.view %x as [6, 8] at [5 - n, (k + 2) floordiv 2 * 3 - 1] fill 0.0 : !looptree.tile<f16>
    %out = looptree.output 0 as [6, 6] at [m, n] : !looptree.tile<f32>
    looptree.for m step 4 as grid {
      %acc = looptree.buffer over [m, n] in shared : !looptree.tile<f32>
      looptree.accumulate %acc from 0.0 {
        looptree.for k step 2 as pipelined stages 3 {
          %t = looptree.buffer like %a in shared circular : !looptree.tile<f16>
          looptree.copy %a to %t async
          looptree.barrier
          looptree.contract %t, %b into %acc on wgmma
          looptree.reduce max %t into %acc
          looptree.mask %acc where [m - n] else 0.0
        }
      } then {
        looptree.map %acc into %out {
        ^bb0(%v: f32):
          nn.yield %v
        }
      }
    }
  }
  func.return %y : tensor<6x6xf32>
}

// CHECK:      looptree.nest [m = 6, n = 6] reduce [k = 8] threads 128 menu [resident [] space [8, 16] traffic [90, 70]] space 64 : tensor<6x6xf32> {
// CHECK-NEXT:   %a = looptree.view %x as [6, 2, 4] at [m, k floordiv 4, k mod 4] : !looptree.tile<f16>
// CHECK-NEXT:   %b = looptree.view %x as [6, 8] at [5 - n, (k + 2) floordiv 2 * 3 - 1] fill 0.0 : !looptree.tile<f16>
// CHECK-NEXT:   %out = looptree.output 0 as [6, 6] at [m, n] : !looptree.tile<f32>
// CHECK-NEXT:   looptree.for m step 4 as grid {
// CHECK-NEXT:     %acc = looptree.buffer over [m, n] in shared : !looptree.tile<f32>
// CHECK-NEXT:     looptree.accumulate %acc from 0.0 {
// CHECK-NEXT:       looptree.for k step 2 as pipelined stages 3 {
// CHECK-NEXT:         %t = looptree.buffer like %a in shared circular : !looptree.tile<f16>
// CHECK-NEXT:         looptree.copy %a to %t async
// CHECK-NEXT:         looptree.barrier
// CHECK-NEXT:         looptree.contract %t, %b into %acc on wgmma
// CHECK-NEXT:         looptree.reduce max %t into %acc
// CHECK-NEXT:         looptree.mask %acc where [m - n] else 0.0
// CHECK-NEXT:       }
// CHECK-NEXT:     } then {
// CHECK-NEXT:       looptree.map %acc into %out {
