// RUN: accc-opt %s -p convert-nn-to-looptree,accel-rotate-tensors | filecheck %s

func.func @main(%x: tensor<1x6x8x8xi8>) -> tensor<1x6x2x2xi8> {
  %wide = nn.pool max %x window [2, 2] strides [2, 2] dilations [1, 1] pads [0, 0, 0, 0] in i8 : tensor<1x6x4x4xi8>
  %y = nn.pool max %wide window [2, 2] strides [2, 2] dilations [1, 1] pads [0, 0, 0, 0] in i8 : tensor<1x6x2x2xi8>
  func.return %y : tensor<1x6x2x2xi8>
}

// A copy rotates the input, and another the result. None stands between the layers.
// CHECK:     looptree.nest {{.*}} : tensor<1x8x8x6xi8>
// CHECK:     looptree.nest {{.*}} : tensor<1x4x4x6xi8>
// CHECK-NOT: tensor<1x6x4x4xi8>
// CHECK:     looptree.nest {{.*}} : tensor<1x2x2x6xi8>
// CHECK:     looptree.nest {{.*}} : tensor<1x6x2x2xi8>
