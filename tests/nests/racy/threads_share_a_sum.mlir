// All threads add to one element.

builtin.module {
  func.func @main(%a: tensor<6x64xf32>) -> tensor<6x64xf32> {
    %y = looptree.nest [i = 6, k = 64] threads 64 : tensor<6x64xf32> {
      %x = looptree.view %a as [6, 64] at [i, k] : !looptree.tile<f32>
      %out = looptree.output 0 as [6, 64] at [i, k] : !looptree.tile<f32>
      %sum = looptree.buffer over [i] in shared : !looptree.tile<f32>
      looptree.map into %sum {
        %z = nn.literal 0.0 : f32
        nn.yield %z
      }
      looptree.for k step 1 as thread {
        looptree.reduce add %x into %sum
      }
      looptree.map %x, %sum into %out {
      ^bb0(%s: f32, %m: f32):
        %q = nn.scalar sub %s, %m : f32
        nn.yield %q
      }
    }
    func.return %y : tensor<6x64xf32>
  }
}
