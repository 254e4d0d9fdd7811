// RUN: accc-opt %s -p accel-fit-chip | filecheck %s

func.func @main(%a: tensor<4x4xi8>, %f: tensor<4x4xf32>) -> (tensor<4x4xf32>, tensor<4x4xf32>) {
  %x = nn.matmul %a by %a in i32 : tensor<4x4xf32>
  %y = nn.matmul %f by %f in f32 : tensor<4x4xf32>
  func.return %x, %y : tensor<4x4xf32>, tensor<4x4xf32>
}

// CHECK:      nn.matmul %a by %a in i32 : tensor<4x4xi32>
// CHECK-NEXT: nn.elementwise {{.*}}the chip has no float32
// CHECK:      nn.matmul %f by %f {{.*}}the chip sums products of 8 bits in int32
