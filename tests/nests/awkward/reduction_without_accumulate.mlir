// An inner thread loop reduces into a register, with no accumulate.

builtin.module {
  func.func @main(%a: tensor<6x64xf32>) -> tensor<6xf32> {
    %y = looptree.nest [i = 6] reduce [k = 64] threads 64 : tensor<6xf32> {
      %x = looptree.view %a as [6, 64] at [i, k] : !looptree.tile<f32>
      %out = looptree.output 0 as [6] at [i] : !looptree.tile<f32>
      looptree.for i step 1 as thread {
        %acc = looptree.buffer over [i] in registers : !looptree.tile<f32>
        looptree.map into %acc {
          %z = nn.literal 0.0 : f32
          nn.yield %z
        }
        looptree.for k step 1 as thread {
          looptree.reduce add %x into %acc
        }
        looptree.copy %acc to %out
      }
    }
    func.return %y : tensor<6xf32>
  }
}
