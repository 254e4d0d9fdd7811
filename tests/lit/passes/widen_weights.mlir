// RUN: accc-opt %s --seed-weights -p looptree-widen-weights | filecheck %s

func.func @main() -> tensor<64x8xf32> {
  %codes = nn.weight "codes" : tensor<32x8xui8>
  %scales = nn.weight "scales" : tensor<2x8xf32>
  %w = nn.dequantize %codes bits 4 axis 0 blocks [32, 1] scales %scales zeros %scales : tensor<64x8xf32>
  %y = looptree.nest [k = 64, n = 8] : tensor<64x8xf32> {
    %b = looptree.view %w as [64, 8] at [k, n] : !looptree.tile<f32>
    %out = looptree.output 0 as [64, 8] at [k, n] : !looptree.tile<f32>
    looptree.copy %b to %out
  }
  func.return %y : tensor<64x8xf32>
}

// CHECK-NOT: nn.dequantize
// CHECK:     as [32, 8] at [k floordiv 2, n] : !looptree.tile<ui8>
// CHECK:     as [2] at [k mod 2] : !looptree.tile<i32>
// CHECK:     as [2, 8] at [k floordiv 32, n] : !looptree.tile<f32>
// CHECK:     looptree.map %{{.*}} into %out
// CHECK:     nn.scalar and
