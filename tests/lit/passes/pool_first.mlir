// RUN: accc-opt %s -p nn-pool-first | filecheck %s

func.func @main(%x: tensor<1x8x4xf32>, %w: tensor<4x8x1xf32>) -> tensor<1x4x2xf32> {
  %y = nn.conv %x by %w strides [1] dilations [1] pads [0, 0] groups 1 in f32 : tensor<1x4x4xf32>
  %sums = nn.pool add %y window [2] strides [2] dilations [1] pads [0, 0] in f32 : tensor<1x4x2xf32>
  %means = nn.elementwise %sums : tensor<1x4x2xf32> {
  ^bb0(%a: f32):
    %b = nn.literal 2.0 : f32
    %c = nn.scalar div %a, %b : f32
    nn.yield %c
  }
  func.return %means : tensor<1x4x2xf32>
}

// CHECK: nn.pool add %x {{.*}} tensor<1x8x2xf32>
// CHECK: nn.scalar div
// CHECK: nn.conv {{.*}} tensor<1x4x2xf32>
