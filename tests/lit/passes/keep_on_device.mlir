// RUN: accc-opt %s -p 'nn-assign-host{ops=pool}' | filecheck %s --check-prefix=HOST
// RUN: accc-opt %s -p 'nn-assign-host{ops=pool},nn-keep-on-device' | filecheck %s

func.func @main(%a: tensor<2x4xf32>, %b: tensor<4x3xf32>) -> tensor<2x3xf32> {
  %y = nn.matmul %a by %b in f32 : tensor<2x3xf32>
  func.return %y : tensor<2x3xf32>
}

// HOST: accc.host
// CHECK:     nn.matmul
// CHECK-NOT: accc.host
