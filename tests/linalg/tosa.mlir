// A channels-last CNN. test_linalg.py has upstream lower it to linalg.
func.func @model(%x: tensor<1x8x8x3xf32>, %w: tensor<4x3x3x3xf32>, %b: tensor<4xf32>, %d: tensor<3x3x4x1xf32>, %f: tensor<1x16x5xf32>) -> (tensor<1x1x5xf32>, tensor<1x1xi32>, tensor<1x4x4x4xf32>) {
 %z = "tosa.const"() <{values = dense<0.0> : tensor<1xf32>}> : () -> tensor<1xf32>
 %0 = tosa.conv2d %x, %w, %b, %z, %z {acc_type = f32, pad = array<i64: 1,1,1,1>, stride = array<i64: 1,1>, dilation = array<i64: 1,1>} : (tensor<1x8x8x3xf32>, tensor<4x3x3x3xf32>, tensor<4xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<1x8x8x4xf32>
 %1 = tosa.clamp %0 {min_val = 0.0 : f32, max_val = 6.0 : f32} : (tensor<1x8x8x4xf32>) -> tensor<1x8x8x4xf32>
 %2 = tosa.depthwise_conv2d %1, %d, %b, %z, %z {acc_type = f32, pad = array<i64: 1,1,1,1>, stride = array<i64: 1,1>, dilation = array<i64: 1,1>} : (tensor<1x8x8x4xf32>, tensor<3x3x4x1xf32>, tensor<4xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<1x8x8x4xf32>
 %3 = tosa.max_pool2d %2 {kernel = array<i64: 3,3>, pad = array<i64: 0,1,0,1>, stride = array<i64: 2,2>} : (tensor<1x8x8x4xf32>) -> tensor<1x4x4x4xf32>
 %4 = tosa.avg_pool2d %3, %z, %z {acc_type = f32, kernel = array<i64: 3,3>, pad = array<i64: 1,0,1,0>, stride = array<i64: 2,2>} : (tensor<1x4x4x4xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<1x2x2x4xf32>
 %s = tosa.const_shape {values = dense<[1,1,16]> : tensor<3xindex>} : () -> !tosa.shape<3>
 %5 = tosa.reshape %4, %s : (tensor<1x2x2x4xf32>, !tosa.shape<3>) -> tensor<1x1x16xf32>
 %6 = tosa.matmul %5, %f, %z, %z : (tensor<1x1x16xf32>, tensor<1x16x5xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<1x1x5xf32>
 %7 = tosa.sigmoid %6 : (tensor<1x1x5xf32>) -> tensor<1x1x5xf32>
 %8 = tosa.argmax %6 {axis = 2 : i32} : (tensor<1x1x5xf32>) -> tensor<1x1xi32>
 return %7, %8, %3 : tensor<1x1x5xf32>, tensor<1x1xi32>, tensor<1x4x4x4xf32>
}
