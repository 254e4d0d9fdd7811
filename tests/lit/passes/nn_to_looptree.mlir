// RUN: accc-opt %s -p convert-nn-to-looptree | filecheck %s

func.func @main(%flat: tensor<256xf32>, %w: tensor<6x2x3x3xf32>, %ids: tensor<5xi64>) -> (tensor<1x6x4x4xf32>, tensor<5xf32>) {
  %x = nn.reshape %flat : tensor<1x4x8x8xf32>
  %y = nn.conv %x by %w strides [2, 2] dilations [1, 1] pads [1, 1, 1, 1] groups 2 in f32 : tensor<1x6x4x4xf32> loc("conv")
  %z = nn.gather %flat at %ids axis 0 : tensor<5xf32>
  func.return %y, %z : tensor<1x6x4x4xf32>, tensor<5xf32>
}

// CHECK-NOT:  nn.reshape
// CHECK:      looptree.nest [g = 2, k = 3, p = 4, q = 4] reduce [c = 2, r = 3, s = 3] attributes {accc.op = "conv", accc.macs = 1728 : i64}
// CHECK-NEXT:   %a = looptree.view %flat as [1, 2, 2, 8, 8] at [0, g, c, p * 2 + r - 1, q * 2 + s - 1] fill 0.0
// CHECK-NEXT:   %b = looptree.view %w as [2, 3, 2, 3, 3] at [g, k, c, r, s]
// CHECK:        looptree.contract %a, %b into %acc
// CHECK:      } loc("conv")
// CHECK:      looptree.view %flat as [256] at [entry] where [entry] is %entry
