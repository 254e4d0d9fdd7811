// RUN: accc-opt %s -p nn-decompose,nn-fuse | filecheck %s
// RUN: accc-opt %s -p convert-nn-to-looptree --verify-diagnostics | filecheck %s --check-prefix=UNEXPANDED

func.func @main(%x: tensor<2x5xf16>) -> tensor<2x5xf16> {
  %y = nn.softmax %x axis 1 : tensor<2x5xf16> loc("probabilities")
  func.return %y : tensor<2x5xf16>
}

// CHECK:     nn.reduce max %x axes [1] in f16
// CHECK:     nn.scalar exp {{.*}} : f32
// CHECK:     nn.reduce add {{.*}} axes [1] in f32 : tensor<2x1xf32> loc("probabilities")
// CHECK:     nn.scalar div
// CHECK-NOT: nn.softmax

// UNEXPANDED: in 'probabilities': run nn-decompose to expand nn.softmax
