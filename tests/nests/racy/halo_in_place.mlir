// Neighbouring points update the same element of a halo in place.

!t = !looptree.tile<f32>
func.func @main(%a: tensor<12xf32>, %b: tensor<3xf32>) -> tensor<10xf32> {
  %y = looptree.nest [p = 10] reduce [r = 3] threads 32 : tensor<10xf32> {
%x = looptree.view %a as [12] at [p + r] : !t
%w = looptree.view %b as [3] at [r] : !t
%out = looptree.output 0 as [10] at [p] : !t
%win = looptree.buffer like %x in shared : !t
looptree.copy %x to %win
looptree.map %win into %win {
^bb1(%s: f32):
 %q = nn.scalar mul %s, %s : f32
 nn.yield %q
}
looptree.map into %out {
 %z = nn.literal 0.0 : f32
 nn.yield %z
}
looptree.contract %win, %w into %out
  }
  func.return %y : tensor<10xf32>
}
