// Each thread carries its own registers.

builtin.module {
  func.func @main(%a: tensor<6x64xf32>) -> tensor<6xf32> {
    %y = looptree.nest [i = 6] reduce [k = 64] : tensor<6xf32> {
      %x = looptree.view %a as [6, 64] at [i, k] : !looptree.tile<f32>
      %out = looptree.output 0 as [6] at [i] : !looptree.tile<f32>
      looptree.for i step 1 as thread {
        %l0 = looptree.buffer like %out in registers : !looptree.tile<f32>
        looptree.map into %l0 {
          %z = nn.literal 0.0 : f32
          nn.yield %z
        }
        %g = looptree.for k step 24 carry %l0 : !looptree.tile<f32> {
        ^bb0(%old: !looptree.tile<f32>):
          %new = looptree.buffer like %out in registers : !looptree.tile<f32>
          looptree.copy %old to %new
          looptree.reduce max %x into %new
          looptree.yield %new
        }
        looptree.copy %g to %out
      }
    }
    func.return %y : tensor<6xf32>
  }
}
