// RUN: accc-opt %s -p convert-nn-to-looptree,looptree-pack-operands,looptree-winograd --seed-weights | filecheck %s

func.func @main(%x: tensor<64x96x27x27xf32>, %y: tensor<1x96x5x5xf32>) -> (tensor<64x256x27x27xf32>, tensor<1x256x1x1xf32>) {
  %w = nn.weight "w" : tensor<256x96x5x5xf32>
  %large = nn.conv %x by %w strides [1, 1] dilations [1, 1] pads [2, 2, 2, 2] groups 1 in f32 : tensor<64x256x27x27xf32>
  %small = nn.conv %y by %w strides [1, 1] dilations [1, 1] pads [0, 0, 0, 0] groups 1 in f32 : tensor<1x256x1x1xf32>
  func.return %large, %small : tensor<64x256x27x27xf32>, tensor<1x256x1x1xf32>
}

// CHECK: looptree.nest [i = 12096, u = 8, c = 96] reduce [t = 8]
// CHECK: looptree.nest [n = 64, p = 27, q = 7, plane = 8, k = 256] reduce [r = 5, c = 96]
// CHECK: looptree.nest [i = 1728, u = 27, c = 256] reduce [t = 8, r0 = 5, r1 = 5, r2 = 96]
// CHECK: looptree.for r0 to %end step 1
// CHECK: looptree.nest [k = 256] reduce [r = 5, s = 5, c = 96]
