// RUN: accc-opt %s -p nn-fold-scales --seed-weights --split-input-file | filecheck %s

func.func @main(%x: tensor<1x2x4x4xf32>) -> tensor<1x3x4x4xf32> {
  %w = nn.weight "filter" : tensor<3x2x1x1xf32>
  %s = nn.weight "scale" : tensor<1x3x1x1xf32>
  %y = nn.conv %x by %w strides [1, 1] dilations [1, 1] pads [0, 0, 0, 0] groups 1 in f32 : tensor<1x3x4x4xf32> loc("conv")
  %z = nn.elementwise %s, %y : tensor<1x3x4x4xf32> {
  ^bb0(%a: f32, %b: f32):
    %c = nn.scalar mul %a, %b : f32
    nn.yield %c
  } loc("norm")
  func.return %z : tensor<1x3x4x4xf32>
}

// CHECK:      %w0 = nn.weight "w0" : tensor<3x2x1x1xf32>
// CHECK-NEXT: %y = nn.conv %x by %w0 {{.*}} loc(fused["conv", "norm"])
// CHECK-NEXT: func.return %y

// -----

// A scale that differs from row to row is not a scale of the weights.
func.func @main(%x: tensor<4x2xf32>) -> tensor<4x3xf32> {
  %w = nn.weight "matrix" : tensor<2x3xf32>
  %s = nn.weight "scale" : tensor<4x1xf32>
  %y = nn.matmul %x by %w in f32 : tensor<4x3xf32>
  %z = nn.elementwise %y, %s : tensor<4x3xf32> {
  ^bb0(%a: f32, %b: f32):
    %c = nn.scalar mul %a, %b : f32
    nn.yield %c
  }
  func.return %z : tensor<4x3xf32>
}

// CHECK:      nn.matmul %x by %w in
// CHECK-NEXT: nn.elementwise %y, %s
