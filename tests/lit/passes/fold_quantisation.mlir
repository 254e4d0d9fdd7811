// RUN: accc-opt %s -p nn-fold-quantisation | filecheck %s

func.func @main(%x: tensor<4x4xi8>) -> tensor<4x4xui8> {
  %y = nn.matmul %x by %x in i32 : tensor<4x4xui8> {
  ^bb0(%sum: i32):
    %bias = nn.literal 8 : i32
    %scale = nn.literal 0.25 : f32
    %step = nn.literal 0.5 : f32
    %zero = nn.literal 0.0 : f32
    %point = nn.literal 10.0 : f32
    %top = nn.literal 255.0 : f32
    %0 = nn.scalar add %sum, %bias : i32
    %1 = nn.scalar cast %0 : f32
    %2 = nn.scalar mul %1, %scale : f32
    %3 = nn.scalar max %2, %zero : f32
    %4 = nn.scalar div %3, %step : f32
    %5 = nn.scalar round %4 : f32
    %6 = nn.scalar add %5, %point : f32
    %7 = nn.scalar max %6, %zero : f32
    %8 = nn.scalar min %7, %top : f32
    %9 = nn.scalar cast %8 : ui8
    nn.yield %9
  }
  func.return %y : tensor<4x4xui8>
}

// CHECK:      nn.scalar cast %{{.*}} : f32
// CHECK-NEXT: nn.literal 14.0
// CHECK-NEXT: nn.literal 0.5
// CHECK-NEXT: nn.scalar mul
// CHECK-NEXT: nn.scalar add
// CHECK-NEXT: nn.scalar round
// CHECK-NEXT: nn.literal 10.0
// CHECK-NEXT: nn.scalar max
// CHECK-NEXT: nn.literal 255.0
// CHECK-NEXT: nn.scalar min
// CHECK-NEXT: nn.scalar cast %{{.*}} : ui8
