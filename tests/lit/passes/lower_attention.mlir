// RUN: accc-opt %s -p 'nn-assign-formats{format=float16},convert-nn-to-looptree' | accc-opt | filecheck %s

func.func @main(%q: tensor<2x4x5x8xf32>, %k: tensor<2x2x7x8xf32>, %v: tensor<1x2x7x3xf32>, %mask: tensor<2x1x1x7xf32>) -> tensor<2x4x5x3xf32> {
  %y = nn.attention %q keys %k values %v scale 0.25 band [-4, 2] empty zero with %mask : tensor<2x4x5x3xf32> {
  ^bb0(%score: f32, %m: f32):
    %masked = nn.scalar add %score, %m : f32
    nn.yield %masked
  }
  func.return %y : tensor<2x4x5x3xf32>
}

// The mask stays in float32, the scale joins the body, and the band's lower end excludes no key.
// CHECK:      looptree.nest [b = 2, g = 2, h = 2, i = 5, e = 3] reduce [j = 7, d = 8]
// CHECK-NEXT:   as [2, 2, 2, 5, 8] at [b, g, h, i, d] : !looptree.tile<f16>
// CHECK-NEXT:   as [2, 2, 1, 7, 8] at [b, g, 0, j, d] : !looptree.tile<f16>
// CHECK-NEXT:   as [1, 2, 1, 7, 3] at [0, g, 0, j, e] : !looptree.tile<f16>
// CHECK-NEXT:   %mask as [2, 1, 1, 1, 7] at [b, 0, 0, 0, j] : !looptree.tile<f32>
// CHECK:        looptree.attend {{.*}} where [i - j + 2] empty zero {
// CHECK:          nn.literal 0.25
