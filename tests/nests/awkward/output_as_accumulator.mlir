// The accumulator is the output.

builtin.module {
  func.func @main(%a: tensor<6x64xf32>) -> tensor<6xf32> {
    %y = looptree.nest [i = 6] reduce [k = 64] threads 64 : tensor<6xf32> {
      %x = looptree.view %a as [6, 64] at [i, k] : !looptree.tile<f32>
      %out = looptree.output 0 as [6] at [i] : !looptree.tile<f32>
      looptree.for i step 1 as thread {
        looptree.accumulate %out from 0.0 {
          looptree.for k step 1 as thread {
            looptree.reduce add %x into %out
          }
        } then {
        }
      }
    }
    func.return %y : tensor<6xf32>
  }
}
