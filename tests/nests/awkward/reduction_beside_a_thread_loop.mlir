// The reduction stands outside the inner thread loop.

builtin.module {
  func.func @main(%a: tensor<6x64xf32>) -> tensor<6xf32> {
    %y = looptree.nest [i = 6] reduce [k = 64] threads 64 : tensor<6xf32> {
      %x = looptree.view %a as [6, 64] at [i, k] : !looptree.tile<f32>
      %out = looptree.output 0 as [6] at [i] : !looptree.tile<f32>
      looptree.for i step 1 as thread {
        %acc = looptree.buffer over [i] in registers : !looptree.tile<f32>
        %r = looptree.buffer over [i, k] in registers : !looptree.tile<f32>
        looptree.accumulate %acc from 0.0 {
          looptree.for k step 1 as thread {
            looptree.copy %x to %r
          }
          looptree.reduce add %x into %acc
        } then {
          looptree.copy %acc to %out
        }
      }
    }
    func.return %y : tensor<6xf32>
  }
}
