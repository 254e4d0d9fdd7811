// RUN: accc-opt %s -p convert-nn-to-looptree,looptree-tile-opencl | filecheck %s

func.func @main(%x: tensor<16x64xf32>) -> tensor<64x16xf32> {
  %z = nn.transpose %x [1, 0] : tensor<64x16xf32>
  func.return %z : tensor<64x16xf32>
}

// CHECK: as grid
// CHECK: as thread
