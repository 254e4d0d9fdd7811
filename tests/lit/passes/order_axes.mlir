// RUN: accc-opt %s -p convert-nn-to-looptree,accel-order-axes | filecheck %s

func.func @main(%x: tensor<1x8x8x8xf32>) -> tensor<1x8x1x1xf32> {
  %wide = nn.pool max %x window [2, 2] strides [2, 2] dilations [1, 1] pads [0, 0, 0, 0] in f32 : tensor<1x8x4x4xf32>
  %deep = nn.pool max %wide window [2, 2] strides [2, 2] dilations [1, 1] pads [0, 0, 0, 0] in f32 : tensor<1x8x2x2xf32>
  %y = nn.pool max %deep window [2, 2] strides [2, 2] dilations [1, 1] pads [0, 0, 0, 0] in f32 : tensor<1x8x1x1xf32>
  func.return %y : tensor<1x8x1x1xf32>
}

// CHECK: %wide = looptree.nest {{.*}} : tensor<1x8x4x4xf32, #accel.order<[0, 2, 3, 1]>>
// CHECK: %deep = looptree.nest {{.*}} : tensor<1x8x2x2xf32> {
