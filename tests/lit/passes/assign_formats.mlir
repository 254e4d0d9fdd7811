// RUN: accc-opt %s -p 'nn-assign-formats{format=float16 convert_on_host=true}' --seed-weights | filecheck %s
// RUN: accc-opt %s -p 'nn-assign-formats{format=int8}' --verify-diagnostics | filecheck %s --check-prefix=INT

func.func @main(%x: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %w = nn.weight "matrix" : tensor<4x4xf32>
  %y = nn.matmul %x by %w in f32 : tensor<4x4xf32>
  func.return %y : tensor<4x4xf32>
}

// CHECK: func.func @main(%x: tensor<4x4xf32>) -> tensor<4x4xf32>
// CHECK: [[X:%.*]] = nn.elementwise %x attributes {accc.host = "data crosses in float16"} : tensor<4x4xf16>
// CHECK: %w0 = nn.weight "w0" : tensor<4x4xf16>
// CHECK: [[Y:%.*]] = nn.matmul [[X]] by %w0 in f32 : tensor<4x4xf16>
// CHECK: nn.elementwise [[Y]] attributes {{.*}} : tensor<4x4xf32>

// INT: expected one of float16, bfloat16, float32, float64, not int8
