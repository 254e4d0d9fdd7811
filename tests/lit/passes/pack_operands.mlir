// RUN: accc-opt %s -p convert-nn-to-looptree,looptree-pack-operands --seed-weights | filecheck %s

func.func @main(%x: tensor<2x3x6x6xf16>) -> (tensor<2x8x4x4xf16>, tensor<2x3x4x4xf16>) {
  %w = nn.weight "filter" : tensor<8x3x3x3xf16>
  %y = nn.conv %x by %w strides [1, 1] dilations [1, 1] pads [0, 0, 0, 0] groups 1 in f32 : tensor<2x8x4x4xf16>
  %d = nn.weight "depthwise" : tensor<3x1x3x3xf16>
  %z = nn.conv %x by %d strides [1, 1] dilations [1, 1] pads [0, 0, 0, 0] groups 3 in f32 : tensor<2x3x4x4xf16>
  func.return %y, %z : tensor<2x8x4x4xf16>, tensor<2x3x4x4xf16>
}

// Three channels are padded to a 16-byte chunk: the input by a nest, the filter now.
// CHECK: [[X:%.*]] = looptree.nest {{.*}}"pack"} : tensor<2x6x6x8xf16>
// CHECK:   looptree.view %x as [2, 3, 6, 6] at [d0, d3, d1, d2] fill 0.0
// CHECK: %w0 = nn.weight "w0" : tensor<8x3x3x8xf16>
// CHECK: %y = looptree.nest {{.*}} reduce [r = 3, s = 3, c = 8]
// CHECK:   looptree.view [[X]] as [2, 6, 6, 8] at [n, p + r, q + s, c]

// A depthwise convolution is no matrix product, so it is left as it is.
// CHECK: %z = looptree.nest
// CHECK-NEXT: looptree.view %x
// CHECK-NEXT: looptree.view %d
