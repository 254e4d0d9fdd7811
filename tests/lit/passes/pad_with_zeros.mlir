// RUN: accc-opt %s -p convert-nn-to-looptree,looptree-pad-with-zeros --seed-weights | filecheck %s

func.func @main(%x: tensor<1x16x9x7xi8>) -> tensor<1x8x9x7xi32> {
  %w = nn.weight "w" : tensor<8x16x3x3xi8>
  %padded = nn.pad %x pads [0, 0, 1, 1, 0, 0, 1, 1] fill -128 : tensor<1x16x11x9xi8>
  %y = nn.conv %padded by %w strides [1, 1] dilations [1, 1] pads [0, 0, 0, 0] groups 1 in i32 : tensor<1x8x9x7xi32>
  func.return %y : tensor<1x8x9x7xi32>
}

// The first row, the last, and those between have their own corrections; and so have the columns.
// CHECK: looptree.view %x {{.*}} fill 0 :
// CHECK: as [3, 3, 8] at [(p + 1) floordiv 9 + (p + 8) floordiv 9, (q + 1) floordiv 7 + (q + 6) floordiv 7, k]
// CHECK: nn.scalar add
