// RUN: accc-opt %s -p 'nn-fuse,nn-quantize,nn-assign-host{ops=matmul,elementwise}' --seed-weights | filecheck %s
// RUN: accc-opt %s -p 'nn-fuse,nn-quantize{formats="fc.weights=int4"}' --seed-weights | filecheck %s --check-prefix=PACKED
// RUN: accc-opt %s -p 'nn-quantize{formats="fx.weights=int4"}' --seed-weights --verify-diagnostics | filecheck %s --check-prefix=TYPO

func.func @main(%x: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %w = nn.weight "matrix" : tensor<4x4xf32>
  %y = nn.matmul %x by %w in f32 : tensor<4x4xf32> loc("fc")
  %z = nn.elementwise %y : tensor<4x4xf32> {
  ^bb0(%a: f32):
    %zero = nn.literal 0.0 : f32
    %b = nn.scalar max %a, %zero : f32
    nn.yield %b
  } loc("relu")
  func.return %z : tensor<4x4xf32>
}

// CHECK: func.func @main(%x: tensor<4x4xf32>) -> tensor<4x4xf32>
// CHECK: [[X:%.*]] = nn.elementwise %x attributes {{.*}}accc.host = "data crosses in int8"} : tensor<4x4xi8>
// CHECK: %w0 = nn.weight "w0" : tensor<4x4xi8>
// CHECK: [[Y:%.*]] = nn.matmul [[X]] by %w0 in i32 {{.*}} : tensor<4x4xui8>
// CHECK-NOT: f32
// CHECK: nn.scalar shr
// CHECK: nn.elementwise [[Y]] attributes {{.*}}accc.host = {{.*}} : tensor<4x4xf32>

// PACKED: nn.weight {{.*}} : tensor<4x2xui8>
// PACKED: nn.dequantize {{.*}} bits 4 {{.*}} : tensor<4x4xi8>

// TYPO: the formats name 'fx', which is no input or node that the program computes
