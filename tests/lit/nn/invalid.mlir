// RUN: %cases | filecheck %s

// CHECK: expected a static, non-empty shape
func.func @main() {
  %w = nn.weight "w" : tensor<?xf32>
  func.return
}

// -----

// CHECK: a filter [6, 3, 3, 3] in 1 groups does not suit an input [1, 4, 8, 8]
func.func @main(%x: tensor<1x4x8x8xf32>) {
  %w = nn.weight "w" : tensor<6x3x3x3xf32>
  %y = nn.conv %x by %w strides [1, 1] dilations [1, 1] pads [0, 0, 0, 0] groups 1 in f32 : tensor<1x6x6x6xf32>
  func.return
}

// -----

// CHECK: the result has shape [1, 1, 1, 1], not [1, 1, 2, 2]
func.func @main(%x: tensor<1x4x8x8xf32>) {
  %y = nn.conv %x by %x strides [1, 1] dilations [1, 1] pads [0, 0, 0, 0] groups 1 in f32 : tensor<1x1x2x2xf32>
  func.return
}

// -----

// CHECK: cannot multiply [2, 3] by [2, 3]
func.func @main(%m: tensor<2x3xf32>) {
  %y = nn.matmul %m by %m in f32 : tensor<2x3xf32>
  func.return
}

// -----

// CHECK: `with` operands need an epilogue
func.func @main(%x: tensor<1x4x8x8xf32>) {
  %y = nn.matmul %x by %x in f32 with %x : tensor<1x4x8x8xf32>
  func.return
}

// -----

// CHECK: the window [9, 9] exceeds the padded input [8, 8]
func.func @main(%x: tensor<1x4x8x8xf32>) {
  %y = nn.pool max %x window [9, 9] strides [1, 1] dilations [1, 1] pads [0, 0, 0, 0] in f32 : tensor<1x4x1x1xf32>
  func.return
}

// -----

// CHECK: cannot reduce by sub
func.func @main(%m: tensor<2x3xf32>) {
  %y = nn.reduce sub %m axes [0] in f32 : tensor<1x3xf32>
  func.return
}

// -----

// CHECK: [2] are not distinct axes of a tensor of rank 2
func.func @main(%m: tensor<2x3xf32>) {
  %y = nn.reduce add %m axes [2] in f32 : tensor<2x3xf32>
  func.return
}

// -----

// CHECK: an operand of shape [2, 3] does not broadcast to [2, 4]
func.func @main(%m: tensor<2x3xf32>) {
  %y = nn.elementwise %m : tensor<2x4xf32> {
  ^bb0(%a: f32):
    nn.yield %a
  }
  func.return
}

// -----

// CHECK: the body must yield f16, not f32
func.func @main(%m: tensor<2x3xf32>) {
  %y = nn.elementwise %m : tensor<2x3xf16> {
  ^bb0(%a: f32):
    nn.yield %a
  }
  func.return
}

// -----

// CHECK: xor is not defined on float32 and float32
func.func @main(%m: tensor<2x3xf32>) {
  %y = nn.elementwise %m : tensor<2x3xf32> {
  ^bb0(%a: f32):
    %b = nn.scalar xor %a, %a : f32
    nn.yield %b
  }
  func.return
}

// -----

// CHECK: unknown scalar function 'gamma'
func.func @main(%m: tensor<2x3xf32>) {
  %y = nn.elementwise %m : tensor<2x3xf32> {
  ^bb0(%a: f32):
    %b = nn.scalar gamma %a : f32
    nn.yield %b
  }
  func.return
}

// -----

// CHECK: 300 is not a value of int8
func.func @main(%m: tensor<2x3xf32>) {
  %y = nn.elementwise %m : tensor<2x3xi8> {
  ^bb0(%a: f32):
    %b = nn.literal 300 : i8
    nn.yield %b
  }
  func.return
}

// -----

// CHECK: a scalar body uses only its own values
func.func @main(%m: tensor<2x3xf32>) {
  %y = nn.elementwise %m : tensor<2x3xf32> {
  ^bb0(%a: f32):
    nn.yield %m
  }
  func.return
}

// -----

// CHECK: softmax needs a floating-point format
func.func @main(%i: tensor<2x3xi8>) {
  %y = nn.softmax %i axis 0 : tensor<2x3xi8>
  func.return
}

// -----

// CHECK: cannot reshape [2, 3] to [7]
func.func @main(%m: tensor<2x3xf32>) {
  %y = nn.reshape %m : tensor<7xf32>
  func.return
}

// -----

// CHECK: [0, 0] is not a permutation of 2 axes
func.func @main(%m: tensor<2x3xf32>) {
  %y = nn.transpose %m [0, 0] : tensor<2x2xf32>
  func.return
}

// -----

// CHECK: 2 elements from 1 in steps of 2 leave an axis of 3
func.func @main(%m: tensor<2x3xf32>) {
  %y = nn.slice %m starts [0, 1] steps [1, 2] : tensor<2x2xf32>
  func.return
}

// -----

// CHECK: needs 4 pads that are not negative
func.func @main(%m: tensor<2x3xf32>) {
  %y = nn.pad %m pads [0, -1, 0, 0] fill 0.0 : tensor<2x2xf32>
  func.return
}

// -----

// CHECK: nn.concat cannot turn int8 into float32
func.func @main(%m: tensor<2x3xf32>, %i: tensor<2x3xi8>) {
  %y = nn.concat %m, %i axis 0 : tensor<4x3xf32>
  func.return
}

// -----

// CHECK: gather indices must be integers
func.func @main(%m: tensor<2x3xf32>) {
  %y = nn.gather %m at %m axis 0 : tensor<2x3x3xf32>
  func.return
}

// -----

// CHECK: expected 'axis'
func.func @main(%m: tensor<2x3xf32>) {
  %y = nn.softmax %m : tensor<2x3xf32>
  func.return
}

// -----

// CHECK: this value is not defined here
func.func @main() {
  %y = nn.reshape %later : tensor<6xf32>
  func.return
}
