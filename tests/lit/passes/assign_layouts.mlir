// RUN: accc-opt %s -p convert-nn-to-looptree,looptree-assign-layouts | filecheck %s

func.func @main(%x: tensor<2x8x6x6xf16>, %w: tensor<8x8x1x1xf16>) -> tensor<2x8x3x3xf16> {
  %first = nn.conv %x by %w strides [1, 1] dilations [1, 1] pads [0, 0, 0, 0] groups 1 in f32 : tensor<2x8x6x6xf16>
  %pooled = nn.pool max %first window [2, 2] strides [2, 2] dilations [1, 1] pads [0, 0, 0, 0] in f16 : tensor<2x8x3x3xf16>
  %last = nn.conv %pooled by %w strides [1, 1] dilations [1, 1] pads [0, 0, 0, 0] groups 1 in f32 : tensor<2x8x3x3xf16>
  func.return %last : tensor<2x8x3x3xf16>
}

// Channels go last between the nests. The function's input and result may not change.
// CHECK: %first = looptree.nest {{.*}} : tensor<2x6x6x8xf16>
// CHECK:   looptree.view %x as [2, 8, 6, 6] at [n, c, p, q]
// CHECK:   looptree.output 0 as [2, 6, 6, 8] at [n, p, q, k]
// CHECK: %pooled = looptree.nest {{.*}} : tensor<2x3x3x8xf16>
// CHECK:   looptree.view %first as [2, 6, 6, 8] at [n, p * 2 + r, q * 2 + s, c]
// CHECK: %last = looptree.nest {{.*}} : tensor<2x8x3x3xf16>
