// RUN: accc-opt %s -p nn-simplify --seed-weights | filecheck %s
// RUN: accc-opt %s -p nn-simplify --verify-diagnostics | filecheck %s --check-prefix=MISSING

func.func @main(%x: tensor<1x2x4x4xf32>) -> (tensor<1x3x4x4xf32>, tensor<1x3x4x4xf32>) {
  %raw = nn.weight "raw" : tensor<2x3x3x3xf32>
  %w = nn.transpose %raw [1, 0, 2, 3] : tensor<3x2x3x3xf32>
  %flat = nn.reshape %x : tensor<32xf32>
  %back = nn.reshape %flat : tensor<1x2x4x4xf32>
  %dead = nn.softmax %x axis 1 : tensor<1x2x4x4xf32>
  %zeros = nn.pad %back pads [0, 0, 1, 1, 0, 0, 1, 1] fill 0.0 : tensor<1x2x6x6xf32>
  %y = nn.conv %zeros by %w strides [1, 1] dilations [1, 1] pads [0, 0, 0, 0] groups 1 in f32 : tensor<1x3x4x4xf32>
  %ones = nn.pad %x pads [0, 0, 1, 1, 0, 0, 1, 1] fill 1.0 : tensor<1x2x6x6xf32>
  %z = nn.conv %ones by %w strides [1, 1] dilations [1, 1] pads [0, 0, 0, 0] groups 1 in f32 : tensor<1x3x4x4xf32>
  "test.op"() : () -> ()
  func.return %y, %z : tensor<1x3x4x4xf32>, tensor<1x3x4x4xf32>
}

// CHECK:      func.func
// CHECK-NEXT: [[W:%.*]] = nn.weight "w0" : tensor<3x2x3x3xf32>
// CHECK-NEXT: %y = nn.conv %x by [[W]] {{.*}} pads [1, 1, 1, 1]
// CHECK-NEXT: %ones = nn.pad %x
// CHECK-NEXT: %z = nn.conv %ones by [[W]] {{.*}} pads [0, 0, 0, 0]
// CHECK-NEXT: "test.op"

// MISSING: the weight 'raw' is not in the weights file
