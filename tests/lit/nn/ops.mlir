// RUN: %roundtrip

func.func @main(%x: tensor<1x4x8x8xf32>, %ids: tensor<3xi64>) {
  %w = nn.weight "gewicht \C3\A4" : tensor<6x2x3x3xf32>
  // CHECK: %w = nn.weight "gewicht \C3\A4" : tensor<6x2x3x3xf32>
  %bias = nn.weight "bias" : tensor<1x6x1x1xf32>

  %conv = nn.conv %x by %w strides [2, 1] dilations [1, 2] pads [1, 0, 1, 0] groups 2 in f32 with %bias : tensor<1x6x4x4xf16> {
  ^bb0(%sum: f32, %b: f32):
    %shifted = nn.scalar add %sum, %b : f32
    %tiny = nn.literal -1.0e-05 : f32
    %clipped = nn.scalar max %shifted, %tiny : f32
    %half = nn.scalar cast %clipped : f16
    nn.yield %half
  }
  // CHECK:      nn.conv %x by %w strides [2, 1] dilations [1, 2] pads [1, 0, 1, 0] groups 2 in f32 with %bias : tensor<1x6x4x4xf16> {
  // CHECK-NEXT: ^bb0(%sum: f32, %b: f32):
  // CHECK-NEXT:   %shifted = nn.scalar add %sum, %b : f32
  // CHECK-NEXT:   %tiny = nn.literal -1.0e-05 : f32
  // CHECK:        nn.yield %half

  %product = nn.matmul %x by %x in f32 : tensor<1x4x8x8xf32>
  // CHECK: nn.matmul %x by %x in f32 : tensor<1x4x8x8xf32>
  %pool = nn.pool max %x window [2, 2] strides [2, 2] dilations [1, 1] pads [0, 0, 0, 0] in f32 : tensor<1x4x4x4xf32>
  // CHECK-NEXT: nn.pool max %x window [2, 2] strides [2, 2] dilations [1, 1] pads [0, 0, 0, 0] in f32 : tensor<1x4x4x4xf32>
  %total = nn.reduce add %x axes [2, 3] in f32 : tensor<1x4x1x1xf32>
  // CHECK-NEXT: nn.reduce add %x axes [2, 3] in f32 : tensor<1x4x1x1xf32>
  %less = nn.elementwise %x, %total : tensor<1x4x8x8xi1> {
  ^bb0(%u: f32, %v: f32):
    %flag = nn.scalar lt %u, %v : i1
    nn.yield %flag
  }
  // CHECK-NEXT: nn.elementwise %x, %total : tensor<1x4x8x8xi1> {
  %soft = nn.softmax %x axis 1 : tensor<1x4x8x8xf32>
  // CHECK: nn.softmax %x axis 1 : tensor<1x4x8x8xf32>
  %normal = nn.layer_norm %x with %total, %total epsilon 1.0e-05 : tensor<1x4x8x8xf32>
  // CHECK-NEXT: nn.layer_norm %x with %total, %total epsilon 1.0e-05 : tensor<1x4x8x8xf32>
  %flat = nn.reshape %x : tensor<4x64xf32>
  // CHECK-NEXT: nn.reshape %x : tensor<4x64xf32>
  %turned = nn.transpose %flat [1, 0] : tensor<64x4xf32>
  // CHECK-NEXT: nn.transpose %flat [1, 0] : tensor<64x4xf32>
  %part = nn.slice %flat starts [3, 1] steps [-1, 2] : tensor<4x5xf32>
  // CHECK-NEXT: nn.slice %flat starts [3, 1] steps [-1, 2] : tensor<4x5xf32>
  %padded = nn.pad %part pads [0, 1, 0, 2] fill -inf : tensor<4x8xf32>
  // CHECK-NEXT: nn.pad %part pads [0, 1, 0, 2] fill -inf : tensor<4x8xf32>
  %joined = nn.concat %part, %padded axis 1 : tensor<4x13xf32>
  // CHECK-NEXT: nn.concat %part, %padded axis 1 : tensor<4x13xf32>
  %rows = nn.gather %flat at %ids axis 0 : tensor<3x64xf32>
  // CHECK-NEXT: nn.gather %flat at %ids axis 0 : tensor<3x64xf32>
  func.return
}
