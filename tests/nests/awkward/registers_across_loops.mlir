// An inner thread loop fills registers that a later op reads.

builtin.module {
  func.func @main(%a: tensor<6x64xf32>) -> tensor<6xf32> {
    %y = looptree.nest [i = 6] reduce [k = 64] threads 64 : tensor<6xf32> {
      %x = looptree.view %a as [6, 64] at [i, k] : !looptree.tile<f32>
      %out = looptree.output 0 as [6] at [i] : !looptree.tile<f32>
      looptree.for i step 1 as thread {
        %r = looptree.buffer over [i, k] in registers : !looptree.tile<f32>
        %acc = looptree.buffer over [i] in registers : !looptree.tile<f32>
        looptree.for k step 1 as thread {
          looptree.map %x into %r {
          ^bb0(%s: f32):
            %q = nn.scalar mul %s, %s : f32
            nn.yield %q
          }
        }
        looptree.accumulate %acc from 0.0 {
          looptree.reduce add %r into %acc
        } then {
          looptree.copy %acc to %out
        }
      }
    }
    func.return %y : tensor<6xf32>
  }
}
