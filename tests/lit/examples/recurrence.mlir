// RUN: %roundtrip
// A running sum whose state alternates between two buffers, which the loop carries.

func.func @main(%steps: tensor<5x2xf32>) -> tensor<5x2xf32> {
  %y = looptree.nest [t = 5, n = 2] : tensor<5x2xf32> {
    %x = looptree.view %steps as [5, 2] at [t, n] : !looptree.tile<f32>
    %out = looptree.output 0 as [5, 2] at [t, n] : !looptree.tile<f32>
    %ping = looptree.buffer over [n] in registers : !looptree.tile<f32>
    %pong = looptree.buffer over [n] in registers : !looptree.tile<f32>
    looptree.map into %ping {
      %zero = nn.literal 0.0 : f32
      nn.yield %zero
    }
    %last, %spare = looptree.for t step 1 carry %ping, %pong : !looptree.tile<f32>, !looptree.tile<f32> {
    ^bb0(%old: !looptree.tile<f32>, %new: !looptree.tile<f32>):
      looptree.map %old, %x into %new {
      ^bb1(%state: f32, %value: f32):
        %sum = nn.scalar add %state, %value : f32
        nn.yield %sum
      }
      looptree.copy %new to %out
      looptree.yield %new, %old
    }
  }
  func.return %y : tensor<5x2xf32>
}

// CHECK: looptree.for t step 1 carry %ping, %pong : !looptree.tile<f32>, !looptree.tile<f32> {
// CHECK: looptree.yield %new, %old
