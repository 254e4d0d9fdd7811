// RUN: accc-opt %s -p nn-recognise-attention | filecheck %s
// RUN: accc-opt %s -p 'nn-recognise-attention{widest=4}' | filecheck %s --check-prefix=WIDE
// RUN: sed s/f32/f64/g %s | accc-opt -p 'nn-recognise-attention{float64=false}' | filecheck %s --check-prefix=WIDE

func.func @main(%q: tensor<2x4x5x8xf32>, %k: tensor<2x2x1x7x8xf32>, %v: tensor<2x2x1x7x3xf32>, %mask: tensor<2x1x1x7xf32>) -> tensor<2x4x5x3xf32> {
  %k2 = nn.elementwise %k : tensor<2x2x2x7x8xf32> {
  ^bb0(%x: f32):
    nn.yield %x
  }
  %v2 = nn.elementwise %v : tensor<2x2x2x7x3xf32> {
  ^bb0(%x: f32):
    nn.yield %x
  }
  %keys = nn.reshape %k2 : tensor<2x4x7x8xf32>
  %values = nn.reshape %v2 : tensor<2x4x7x3xf32>
  %kt = nn.transpose %keys [0, 1, 3, 2] : tensor<2x4x8x7xf32>
  %products = nn.matmul %q by %kt in f32 : tensor<2x4x5x7xf32>
  %scores = nn.elementwise %products, %mask : tensor<2x4x5x7xf32> {
  ^bb0(%s: f32, %m: f32):
    %four = nn.literal 4.0 : f32
    %scaled = nn.scalar div %s, %four : f32
    %masked = nn.scalar add %scaled, %m : f32
    nn.yield %masked
  }
  %shares = nn.softmax %scores axis 3 : tensor<2x4x5x7xf32>
  %y = nn.matmul %shares by %values in f32 : tensor<2x4x5x3xf32>
  func.return %y : tensor<2x4x5x3xf32>
}

// The repeated key heads are not copied, and the division becomes the scale.
// CHECK:      nn.reshape %k : tensor<2x2x7x8xf32>
// CHECK-NEXT: nn.reshape %v : tensor<2x2x7x3xf32>
// CHECK-NEXT: nn.attention %q keys {{.*}} scale 0.25 empty nan with %mask : tensor<2x4x5x3xf32> {
// CHECK-NOT:  nn.scalar div
// CHECK-NOT:  nn.softmax

// WIDE: nn.softmax
