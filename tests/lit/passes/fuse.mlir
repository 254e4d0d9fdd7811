// RUN: accc-opt %s -p nn-fuse --split-input-file | filecheck %s

func.func @main(%x: tensor<4x4xf32>, %bias: tensor<1x4xf32>) -> tensor<4x4xf32> {
  %y = nn.matmul %x by %x in f32 : tensor<4x4xf32> loc("product")
  %shifted = nn.elementwise %y, %bias : tensor<4x4xf32> {
  ^bb0(%a: f32, %b: f32):
    %c = nn.scalar add %a, %b : f32
    nn.yield %c
  } loc("bias")
  %z = nn.elementwise %x, %shifted : tensor<4x4xf32> {
  ^bb0(%a: f32, %b: f32):
    %c = nn.scalar max %a, %b : f32
    nn.yield %c
  } loc("residual")
  func.return %z : tensor<4x4xf32>
}

// CHECK:      nn.matmul %x by %x in f32 with %bias, %x : tensor<4x4xf32> {
// CHECK-NEXT: ^bb0([[ACC:%.*]]: f32, [[BIAS:%.*]]: f32, [[X:%.*]]: f32):
// CHECK-NEXT:   [[SUM:%.*]] = nn.scalar add [[ACC]], [[BIAS]]
// CHECK-NEXT:   nn.scalar max [[X]], [[SUM]]
// CHECK:      } loc(fused["product", "bias", "residual"])
// CHECK-NEXT: func.return

// -----

// A result that something else needs stays as it is.
func.func @main(%x: tensor<4x4xf32>) -> (tensor<4x4xf32>, tensor<4x4xf32>) {
  %y = nn.matmul %x by %x in f32 : tensor<4x4xf32>
  %z = nn.elementwise %y : tensor<4x4xf32> {
  ^bb0(%a: f32):
    %b = nn.scalar exp %a : f32
    nn.yield %b
  }
  func.return %y, %z : tensor<4x4xf32>, tensor<4x4xf32>
}

// CHECK:      %y = nn.matmul %x by %x in f32 : tensor<4x4xf32>
// CHECK-NEXT: %z = nn.elementwise %y
