// RUN: accc-opt %s -p 'nn-index-slices{least=2}' | filecheck %s

func.func @main(%x: tensor<3x4xf32>) -> (tensor<1x4xf32>, tensor<1x4xf32>, tensor<3x1xf32>) {
  %first = nn.slice %x starts [0, 0] steps [1, 1] : tensor<1x4xf32>
  %last = nn.slice %x starts [2, 0] steps [1, 1] : tensor<1x4xf32>
  %alone = nn.slice %x starts [0, 1] steps [1, 1] : tensor<3x1xf32>
  func.return %first, %last, %alone : tensor<1x4xf32>, tensor<1x4xf32>, tensor<3x1xf32>
}

// CHECK: nn.gather %x at %w0 axis 0 : tensor<1x4xf32>
// CHECK: nn.gather %x at %w1 axis 0 : tensor<1x4xf32>
// CHECK: nn.slice %x starts [0, 1]
