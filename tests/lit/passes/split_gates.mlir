// RUN: accc-opt %s -p nn-split-gates,nn-fuse --seed-weights | filecheck %s

func.func @main(%x: tensor<2x4xf32>) -> tensor<2x3xf32> {
  %w = nn.weight "matrix" : tensor<4x6xf32>
  %y = nn.matmul %x by %w in f32 : tensor<2x6xf32>
  %gate = nn.slice %y starts [0, 0] steps [1, 1] : tensor<2x3xf32>
  %up = nn.slice %y starts [0, 3] steps [1, 1] : tensor<2x3xf32>
  %z = nn.elementwise %gate, %up : tensor<2x3xf32> {
  ^bb0(%a: f32, %b: f32):
    %c = nn.scalar mul %a, %b : f32
    nn.yield %c
  }
  func.return %z : tensor<2x3xf32>
}

// CHECK: [[GATE:%.*]] = nn.matmul %x by {{.*}} in f32 : tensor<2x3xf32>
// CHECK-NOT: nn.slice
// CHECK: nn.matmul %x by {{.*}} with [[GATE]] : tensor<2x3xf32>
