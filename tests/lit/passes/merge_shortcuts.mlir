// RUN: accc-opt %s -p nn-merge-shortcuts --seed-weights | filecheck %s

func.func @main(%x: tensor<1x8x4xf32>, %y: tensor<1x8x4xf32>) -> tensor<1x16x4xf32> {
  %v = nn.weight "v" : tensor<16x8x1xf32>
  %w = nn.weight "w" : tensor<16x8x1xf32>
  %main = nn.conv %x by %v strides [1] dilations [1] pads [0, 0] groups 1 in f32 : tensor<1x16x4xf32>
  %skip = nn.conv %y by %w strides [1] dilations [1] pads [0, 0] groups 1 in f32 : tensor<1x16x4xf32>
  %sum = nn.elementwise %main, %skip : tensor<1x16x4xf32> {
  ^bb0(%a: f32, %b: f32):
    %c = nn.scalar add %a, %b : f32
    nn.yield %c
  }
  func.return %sum : tensor<1x16x4xf32>
}

// CHECK:      [[BOTH:%\w+]] = nn.concat %x, %y axis 1
// CHECK-NEXT: tensor<16x16x1xf32>
// CHECK-NEXT: nn.conv [[BOTH]]
// CHECK-NEXT: func.return
