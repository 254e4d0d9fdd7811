// RUN: accc-opt %s -p nn-share-concatenations | filecheck %s

func.func @main(%a: tensor<2xf32>, %b: tensor<3xf32>, %c: tensor<4xf32>) -> (tensor<5xf32>, tensor<9xf32>) {
  %ab = nn.concat %a, %b axis 0 : tensor<5xf32>
  %abc = nn.concat %a, %b, %c axis 0 : tensor<9xf32>
  func.return %ab, %abc : tensor<5xf32>, tensor<9xf32>
}

// CHECK:      %ab = nn.concat %a, %b axis 0
// CHECK-NEXT: nn.concat %ab, %c axis 0
