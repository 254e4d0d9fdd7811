// RUN: accc-opt %s -p nn-decompose,nn-fuse | filecheck %s
// RUN: accc-opt %s --print-op-generic | accc-opt -p 'nn-decompose{keep=attention}' | filecheck %s --check-prefix=KEPT

func.func @main(%q: tensor<2x4x5x8xf32>, %k: tensor<2x2x7x8xf32>, %v: tensor<2x2x7x3xf32>, %mask: tensor<2x1x1x7xf32>) -> tensor<2x4x5x3xf32> {
  %y = nn.attention %q keys %k values %v scale 0.25 band [-4, 2] empty zero with %mask : tensor<2x4x5x3xf32> {
  ^bb0(%score: f32, %m: f32):
    %masked = nn.scalar add %score, %m : f32
    nn.yield %masked
  }
  func.return %y : tensor<2x4x5x3xf32>
}

// Two query heads share each key head, which is not copied. The band costs two vectors.
// CHECK:     nn.transpose %k [0, 1, 3, 2]
// CHECK-DAG: nn.weight {{.*}} : tensor<1x1x1x5x1xf32>
// CHECK-DAG: nn.weight {{.*}} : tensor<1x1x1x1x7xf32>
// CHECK:     nn.matmul {{.*}} : tensor<2x2x2x5x7xf32> {
// CHECK:       nn.literal 0.25
// CHECK:       nn.scalar select
// CHECK:     nn.reduce max
// CHECK:     nn.matmul {{.*}} : tensor<2x2x2x5x3xf32>

// KEPT: nn.attention %q keys %k values %v scale 0.25 band [-4, 2] empty zero with %mask : tensor<2x4x5x3xf32> {
