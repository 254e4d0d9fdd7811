// RUN: accc-opt %s -p 'convert-nn-to-looptree,looptree-shoehorn{capacity=400 objective=edp},looptree-offer-fusion{capacity=400 objective=edp},accel-cosma{capacity=400 objective=edp},looptree-tile{objective=edp},convert-looptree-to-accel,accel-place-buffers{capacity=400},accel-add-dependences' | accc-opt | filecheck %s

func.func @main(%x: tensor<1x1x256xf32>) -> tensor<1x1x252xf32> {
  %y = nn.pool max %x window [3] strides [1] dilations [1] pads [0, 0] in f32 : tensor<1x1x254xf32>
  %z = nn.pool max %y window [3] strides [1] dilations [1] pads [0, 0] in f32 : tensor<1x1x252xf32>
  func.return %z : tensor<1x1x252xf32>
}

// CHECK: %y = looptree.nest {{.*}} #accel.band<
// CHECK: [[ROWS:%.*]] = looptree.view %y
// CHECK: accel.shift [[ROWS]] as shift
