// RUN: accc-opt %s -p 'convert-nn-to-looptree,looptree-shoehorn{capacity=200},looptree-offer-fusion{capacity=200}' | filecheck %s
// RUN: accc-opt %s -p 'convert-nn-to-looptree,looptree-shoehorn{capacity=200},looptree-offer-fusion{capacity=200},accel-cosma{capacity=200},looptree-tile,convert-looptree-to-accel,accel-place-buffers{capacity=200}' | filecheck %s --check-prefix=BUILT

func.func @main(%a: tensor<64x2xf32>, %b: tensor<2x8xf32>, %c: tensor<8x1xf32>) -> tensor<64x1xf32> {
  %wide = nn.matmul %a by %b in f32 : tensor<64x8xf32>
  %y = nn.matmul %wide by %c in f32 : tensor<64x1xf32>
  func.return %y : tensor<64x1xf32>
}

// With both right factors held, each of the 216 elements outside the chain crosses once.
// CHECK: %y = looptree.nest {{.*}}864] fuses [0]]

// The tensor of 2 KiB between the products never exists whole.
// BUILT:     traffic = 864
// BUILT:     %wide = looptree.nest {{.*}} : tensor<64x8xf32, #accel.band<0>>
// BUILT:       looptree.for m step
// BUILT-NOT: accel.spill
// BUILT:     %y = looptree.nest
// BUILT:       looptree.for m step
