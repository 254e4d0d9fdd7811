// RUN: accc-opt %s --seed-weights -p nn-decompose,nn-fuse,convert-nn-to-looptree | filecheck %s
// RUN: accc-opt %s --seed-weights -p 'nn-decompose{keep=lstm}' | filecheck %s --check-prefix=KEPT

func.func @main(%x: tensor<2x3x5xf32>, %h: tensor<3x4xf32>) -> tensor<2x3x4xf32> {
  %w = nn.weight "w" : tensor<16x5xf32>
  %r = nn.weight "r" : tensor<16x4xf32>
  %b = nn.weight "b" : tensor<16xf32>
  %y = nn.lstm %x by %w and %r bias %b hidden %h cell %h : tensor<2x3x4xf32>
  %z = nn.layer_norm %y epsilon 0.5 : tensor<2x3x4xf32>
  func.return %z : tensor<2x3x4xf32>
}

// One product takes all inputs. A step is three nests, whose views cut out the gates.
// CHECK:     looptree.nest [m = 6, n = 16] reduce [k = 5]
// CHECK:     looptree.nest [m = 3, n = 16] reduce [k = 4]
// CHECK:     as [2, 3, 16] at [0, m, n]
// CHECK:     as [3, 16] at [d0, d1 + 8]
// CHECK:     as [2, 3, 16] at [1, m, n]
// CHECK-NOT: accc.op = "slice"

// KEPT:     nn.lstm %x by %w and %r bias %b hidden %h cell %h : tensor<2x3x4xf32>
// KEPT-NOT: nn.layer_norm
// KEPT:     nn.scalar sqrt
