// relu(x w1) w2 in float16 on mma.sync, with the hidden layer in shared memory a tile at a time.

!half = !looptree.tile<f16>
!tile = !looptree.tile<f32>

func.func @main(%input: tensor<45x40xf16>, %first: tensor<40x72xf16>, %second: tensor<72x19xf16>) -> tensor<45x19xf32> {
  %y = looptree.nest [m = 45, n = 19] reduce [j = 72, k = 40] threads 64 : tensor<45x19xf32> {
    %x = looptree.view %input as [45, 40] at [m, k] : !half
    %w1 = looptree.view %first as [40, 72] at [k, j] : !half
    %w2 = looptree.view %second as [72, 19] at [j, n] : !half
    %out = looptree.output 0 as [45, 19] at [m, n] : !tile
    looptree.for m step 32 as grid {
      %acc = looptree.buffer over [m, n] in shared : !tile
      looptree.accumulate %acc from 0.0 {
        looptree.for j step 32 {
          %sums = looptree.buffer over [m, j] in shared : !tile
          looptree.map into %sums {
            %zero = nn.literal 0.0 : f32
            nn.yield %zero
          }
          looptree.contract %x, %w1 into %sums on mma
          %hidden = looptree.buffer over [m, j] in shared : !half
          looptree.map %sums into %hidden {
          ^bb0(%s: f32):
            %zero = nn.literal 0.0 : f32
            %positive = nn.scalar max %s, %zero : f32
            %narrow = nn.scalar cast %positive : f16
            nn.yield %narrow
          }
          looptree.contract %hidden, %w2 into %acc on mma
        }
      } then {
        looptree.copy %acc to %out
      }
    }
  }
  func.return %y : tensor<45x19xf32>
}
