// RUN: accc-opt %s -p convert-nn-to-looptree,looptree-join-products --seed-weights | filecheck %s

func.func @main(%x: tensor<6x4xf32>) -> (tensor<6x1xf32>, tensor<6x1xf32>) {
  %wq = nn.weight "q" : tensor<4x8xf32>
  %wk = nn.weight "k" : tensor<4x4xf32>
  %q = nn.matmul %x by %wq in f32 : tensor<6x8xf32>
  %k = nn.matmul %x by %wk in f32 : tensor<6x4xf32>
  %a = nn.reduce add %q axes [1] in f32 : tensor<6x1xf32>
  %b = nn.reduce add %k axes [1] in f32 : tensor<6x1xf32>
  func.return %a, %b : tensor<6x1xf32>, tensor<6x1xf32>
}

// CHECK:      [[BOTH:%\w+]] = looptree.nest [m = 6, n = 12] reduce [k = 4]
// CHECK-NOT:  reduce [k = 4]
// CHECK:      looptree.view [[BOTH]] as [6, 12] at [d0, r1]
// CHECK:      looptree.view [[BOTH]] as [6, 12] at [d0, r1 + 8]
