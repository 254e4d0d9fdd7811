// RUN: accc-opt %s -p convert-nn-to-looptree,looptree-join-maps | filecheck %s

func.func @main(%x: tensor<2x16xf32>) -> (tensor<2x1xf32>, tensor<2x1xf32>) {
  %q = nn.slice %x starts [0, 0] steps [1, 1] : tensor<2x8xf32>
  %k = nn.slice %x starts [0, 8] steps [1, 1] : tensor<2x4xf32>
  %a = nn.reduce add %q axes [1] in f32 : tensor<2x1xf32>
  %b = nn.reduce add %k axes [1] in f32 : tensor<2x1xf32>
  func.return %a, %b : tensor<2x1xf32>, tensor<2x1xf32>
}

// CHECK: [[BOTH:%\w+]] = looptree.nest [d0 = 2, d1 = 12]
// CHECK: looptree.view [[BOTH]] as [2, 12] at [d0, r1]
// CHECK: looptree.view [[BOTH]] as [2, 12] at [d0, r1 + 8]
