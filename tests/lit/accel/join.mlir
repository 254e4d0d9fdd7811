// RUN: accc-opt %s -p 'convert-nn-to-looptree,looptree-shoehorn{capacity=16},accel-cosma{capacity=16}' | accc-opt | filecheck %s

func.func @main(%x: tensor<4x4xf32>) -> tensor<6x4xf32> {
  %a = nn.transpose %x [1, 0] : tensor<4x4xf32>
  %b = nn.slice %x starts [0, 0] steps [2, 1] : tensor<2x4xf32>
  %c = nn.matmul %b by %x in f32 : tensor<2x4xf32>
  %y = nn.concat %a, %c axis 0 : tensor<6x4xf32>
  func.return %y : tensor<6x4xf32>
}

// CHECK: %y = accel.join %a, %c : tensor<6x4xf32>
