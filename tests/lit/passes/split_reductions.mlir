// RUN: accc-opt %s -p convert-nn-to-looptree,looptree-split-reductions | filecheck %s

func.func @main(%x: tensor<2x65536xf32>) -> tensor<2x1xf32> {
  %sums = nn.reduce add %x axes [1] in f32 : tensor<2x1xf32>
  func.return %sums : tensor<2x1xf32>
}

// Two warps would do all the work.
// CHECK: [[PARTS:%\w+]] = looptree.nest [d0 = 2, part0 = 64] reduce [r1 = 1024]
// CHECK: looptree.nest [d0 = 2] reduce [part0 = 64]
// CHECK: looptree.view [[PARTS]]
