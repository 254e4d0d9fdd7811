// RUN: accc-opt %s -p nn-expand-decoding | filecheck %s
// RUN: accc-opt %s -p 'nn-expand-decoding{queries=1}' | filecheck %s --check-prefix=KEPT

func.func @main(%q: tensor<1x6x1x8xf32>, %past: tensor<1x2x40x8xf32>, %new: tensor<1x2x1x8xf32>) -> tensor<1x6x1x8xf32> {
  %k = nn.concat %past, %new axis 2 : tensor<1x2x41x8xf32>
  %v = nn.concat %past, %new axis 2 : tensor<1x2x41x8xf32>
  %y = nn.attention %q keys %k values %v scale 1.0 empty nan : tensor<1x6x1x8xf32>
  func.return %y : tensor<1x6x1x8xf32>
}

// The scores are joined, and not the cache. A group's three heads are the rows of each product.
// CHECK-NOT: nn.concat %past
// CHECK:     nn.matmul {{.*}} : tensor<1x2x1x3x40xf32>
// CHECK:     nn.concat {{.*}} : tensor<1x2x3x1x41xf32>
// CHECK:     nn.softmax

// KEPT: nn.attention
