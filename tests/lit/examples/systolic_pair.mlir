// RUN: %roundtrip
// Two processing elements, each with one column of the weights. A feeder streams the input to the
// first, which passes every value on to the second.

func.func @main(%input: tensor<3x4xf32>, %weights: tensor<4x2xf32>) -> tensor<3x2xf32> {
  %y = looptree.nest [m = 3] reduce [k = 4] ordered : tensor<3x2xf32> {
    %x = looptree.view %input as [3, 4] at [m, k] : !looptree.tile<f32>
    %w0 = looptree.view %weights as [4, 2] at [k, 0] : !looptree.tile<f32>
    %w1 = looptree.view %weights as [4, 2] at [k, 1] : !looptree.tile<f32>
    %out0 = looptree.output 0 as [3, 2] at [m, 0] : !looptree.tile<f32>
    %out1 = looptree.output 0 as [3, 2] at [m, 1] : !looptree.tile<f32>
    %feed = looptree.channel depth 1 : !looptree.fifo<f32>
    %link = looptree.channel depth 1 : !looptree.fifo<f32>
    looptree.concurrent {
      looptree.for m step 1 {
        looptree.for k step 1 as pipelined {
          looptree.send %x to %feed
        }
      }
    } and {
      looptree.for m step 1 {
        looptree.accumulate %out0 from 0.0 {
          looptree.for k step 1 as pipelined {
            %first = looptree.buffer over [m, k] in registers : !looptree.tile<f32>
            looptree.receive %first from %feed
            looptree.send %first to %link
            looptree.contract %first, %w0 into %out0
          }
        } then {
        }
      }
    } and {
      looptree.for m step 1 {
        looptree.accumulate %out1 from 0.0 {
          looptree.for k step 1 as pipelined {
            %second = looptree.buffer over [m, k] in registers : !looptree.tile<f32>
            looptree.receive %second from %link
            looptree.contract %second, %w1 into %out1
          }
        } then {
        }
      }
    }
  }
  func.return %y : tensor<3x2xf32>
}

// CHECK:      %feed = looptree.channel depth 1 : !looptree.fifo<f32>
// CHECK:      looptree.concurrent {
// CHECK:        looptree.send %x to %feed
// CHECK:      } and {
// CHECK:        looptree.receive %first from %feed
// CHECK-NEXT:   looptree.send %first to %link
// CHECK:      } and {
// CHECK:        looptree.receive %second from %link
