// Carried tiles change places.

builtin.module {
  func.func @main(%a: tensor<6x64xf32>) -> tensor<6xf32> {
    %y = looptree.nest [i = 6] reduce [k = 64] threads 64 : tensor<6xf32> {
      %x = looptree.view %a as [6, 64] at [i, k] : !looptree.tile<f32>
      %out = looptree.output 0 as [6] at [i] : !looptree.tile<f32>
      %a0 = looptree.buffer over [i] in shared : !looptree.tile<f32>
      looptree.map into %a0 {
        %z = nn.literal 0.0 : f32
        nn.yield %z
      }
      %b0 = looptree.buffer over [i] in shared : !looptree.tile<f32>
      looptree.map into %b0 {
        %z_1 = nn.literal 0.0 : f32
        nn.yield %z_1
      }
      %f, %g = looptree.for k step 16 carry %a0, %b0 : !looptree.tile<f32>, !looptree.tile<f32> {
      ^bb0(%p: !looptree.tile<f32>, %o: !looptree.tile<f32>):
        looptree.reduce add %x into %p
        looptree.yield %o, %p
      }
      looptree.copy %f to %out
    }
    func.return %y : tensor<6xf32>
  }
}
