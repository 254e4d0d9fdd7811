// A tile that is carried in place is read by its first name.

builtin.module {
  func.func @main(%a: tensor<6x64xf32>) -> tensor<6xf32> {
    %y = looptree.nest [i = 6] reduce [k = 64] threads 64 : tensor<6xf32> {
      %x = looptree.view %a as [6, 64] at [i, k] : !looptree.tile<f32>
      %out = looptree.output 0 as [6] at [i] : !looptree.tile<f32>
      %sum = looptree.buffer over [i] in shared : !looptree.tile<f32>
      %l0 = looptree.buffer over [i] in shared : !looptree.tile<f32>
      looptree.map into %sum {
        %z = nn.literal 0.0 : f32
        nn.yield %z
      }
      looptree.map into %l0 {
        %z_1 = nn.literal 0.0 : f32
        nn.yield %z_1
      }
      %f, %g = looptree.for k step 16 carry %sum, %l0 : !looptree.tile<f32>, !looptree.tile<f32> {
      ^bb0(%acc: !looptree.tile<f32>, %old: !looptree.tile<f32>):
        looptree.reduce add %x into %acc
        %new = looptree.buffer over [i] in shared : !looptree.tile<f32>
        looptree.copy %old to %new
        looptree.reduce max %x into %new
        looptree.yield %acc, %new
      }
      looptree.copy %sum to %out
    }
    func.return %y : tensor<6xf32>
  }
}
