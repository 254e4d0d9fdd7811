// RUN: accc-opt %s --seed-weights -p 'accel-match{target=vta}' | filecheck %s --check-prefix=VTA
// RUN: accc-opt %s --seed-weights -p 'accel-match{target="flexasr,hlscnn"}' | filecheck %s --check-prefix=BOTH
// RUN: accc-opt %s --seed-weights -p accel-match --verify-diagnostics | filecheck %s --check-prefix=NONE

func.func @main(%x: tensor<1x3x4x4xf32>) -> tensor<1x8x4x4xf32> {
  %w = nn.weight "w" : tensor<8x3x3x3xf32>
  %y = nn.conv %x by %w strides [1, 1] dilations [1, 1] pads [1, 1, 1, 1] groups 1 in f32 : tensor<1x8x4x4xf32>
  %z = nn.elementwise %y : tensor<1x8x4x4xf32> {
  ^bb0(%a: f32):
    %zero = nn.literal 0.0 : f32
    %b = nn.scalar max %a, %zero : f32
    nn.yield %b
  }
  func.return %z : tensor<1x8x4x4xf32>
}

// VTA:     accel.windows %x window [3, 3] {{.*}} border zero : tensor<16x27xf32>
// VTA:     nn.pad {{.*}} : tensor<16x32xf32>
// VTA:     accel.call linear {{.*}} on "vta" options {relu = true} {{.*}}accc.macs = 3456{{.*}} : tensor<16x16xf32>
// VTA:     nn.slice {{.*}} : tensor<16x8xf32>
// VTA-NOT: nn.elementwise

// BOTH-NOT: accel.windows
// BOTH:     accel.call conv2d %x, %w on "hlscnn"
// BOTH:     nn.elementwise

// NONE: the IR names no target
