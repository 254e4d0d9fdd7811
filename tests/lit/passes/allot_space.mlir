// RUN: accc-opt %s -p 'convert-nn-to-looptree,looptree-allot-space{capacity=64}' | filecheck %s
// RUN: accc-opt %s -p 'looptree-allot-space{capacity=0}' --verify-diagnostics | filecheck %s --check-prefix=NONE

func.func @main(%x: tensor<4x6xf32>, %i: tensor<2xi64>) -> tensor<2x4xf32> {
  %t = nn.transpose %x [1, 0] : tensor<6x4xf32>
  %y = nn.gather %t at %i axis 0 : tensor<2x4xf32>
  func.return %y : tensor<2x4xf32>
}

// CHECK: looptree.nest [d0 = 6, d1 = 4] space 64 attributes
// CHECK: looptree.nest [d0 = 2, d1 = 4] attributes
// NONE: the capacity must be positive, not 0
