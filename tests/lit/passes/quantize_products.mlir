// RUN: accc-opt %s -p nn-quantize-products --seed-weights | filecheck %s

builtin.module attributes {accc.calibration = {formats = ["int8*0.5", ""]}} {
  func.func @main(%x: tensor<4x4xf32>) -> tensor<4x4xf32> {
    %w = nn.weight "matrix" : tensor<4x4xf32>
    %y = nn.matmul %x by %w in f32 : tensor<4x4xf32>
    func.return %y : tensor<4x4xf32>
  }
}

// CHECK: [[X:%.*]] = nn.elementwise %x {{.*}} : tensor<4x4xi8>
// CHECK: nn.literal 2.0
// CHECK: [[W:%.*]] = nn.weight {{.*}} : tensor<4x4xi8>
// CHECK: nn.matmul [[X]] by [[W]] in i32 with
