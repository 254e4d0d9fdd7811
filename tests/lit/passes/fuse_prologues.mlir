// RUN: accc-opt %s -p convert-nn-to-looptree,looptree-pack-operands,looptree-fuse-prologues --seed-weights | filecheck %s

func.func @main(%x: tensor<6x16xf16>, %scale: tensor<1x16xf16>) -> tensor<6x8xf16> {
  %w = nn.weight "matrix" : tensor<16x8xf16>
  %scaled = nn.elementwise %x, %scale : tensor<6x16xf16> {
  ^bb0(%a: f16, %b: f16):
    %c = nn.scalar mul %a, %b : f16
    nn.yield %c
  }
  %y = nn.matmul %scaled by %w in f32 : tensor<6x8xf16>
  func.return %y : tensor<6x8xf16>
}

// CHECK:      looptree.nest
// CHECK-SAME: [m = 6, n = 8] reduce [k = 16]
// CHECK:      looptree.view %scale as [16] at [k]
// CHECK:      looptree.map %a, {{%.*}} into %changed
// CHECK:      looptree.contract %changed, %b into %acc
