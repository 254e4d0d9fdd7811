// Two loops of one trip carry tiles in one scope.

builtin.module {
  func.func @main(%a: tensor<6x64xf32>) -> tensor<6xf32> {
    %y = looptree.nest [i = 6] reduce [k = 64] threads 64 : tensor<6xf32> {
      %x = looptree.view %a as [6, 64] at [i, k] : !looptree.tile<f32>
      %out = looptree.output 0 as [6] at [i] : !looptree.tile<f32>
      %u = looptree.buffer over [i] in shared : !looptree.tile<f32>
      %v = looptree.buffer over [i] in shared : !looptree.tile<f32>
      looptree.map into %u {
        %z = nn.literal 0.0 : f32
        nn.yield %z
      }
      looptree.map into %v {
        %z_1 = nn.literal 0.0 : f32
        nn.yield %z_1
      }
      %f1, %g1 = looptree.for k step 64 carry %u, %v : !looptree.tile<f32>, !looptree.tile<f32> {
      ^bb0(%p: !looptree.tile<f32>, %o: !looptree.tile<f32>):
        looptree.reduce add %x into %p
        looptree.yield %o, %p
      }
      %f2, %g2 = looptree.for k step 64 carry %u, %v : !looptree.tile<f32>, !looptree.tile<f32> {
      ^bb0(%p_1: !looptree.tile<f32>, %o_1: !looptree.tile<f32>):
        looptree.reduce add %x into %p_1
        looptree.yield %o_1, %p_1
      }
      looptree.copy %g2 to %out
    }
    func.return %y : tensor<6xf32>
  }
}
