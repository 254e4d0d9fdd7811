// RUN: accc-opt %s --seed-weights -p 'accel-encode-calls{target=vta}' | filecheck %s
// RUN: accc-opt %s --seed-weights -p 'accel-encode-calls{target=hlscnn}' --verify-diagnostics | filecheck %s --check-prefix=OTHER

func.func @main(%x: tensor<16x2xf32>) -> tensor<2x16xf32> {
  %w = nn.weight "w" : tensor<16x16xf32>
  %b = nn.weight "b" : tensor<16xf32>
  %t = nn.transpose %x [1, 0] : tensor<2x16xf32>
  %y = accel.call linear %t, %w, %b on "vta" options {relu = true} : tensor<2x16xf32>
  %z = accel.call linear %y, %w, %b on "vta" options {relu = false} : tensor<2x16xf32>
  func.return %z : tensor<2x16xf32>
}

// CHECK:     [[X:%.*]] = accel.encode %x to "int8*{{.*}}" : tensor<16x2xi8>
// CHECK:     nn.transpose [[X]] [1, 0] : tensor<2x16xi8>
// CHECK:     [[Y:%.*]] = accel.call linear {{.*}} numbers ["int8*{{.*}}", "int32*{{.*}}"] : tensor<2x16xi8>
// CHECK-NOT: accel.decode
// CHECK:     [[Z:%.*]] = accel.call linear [[Y]],
// CHECK:     accel.decode [[Z]] from "int8*{{.*}}" : tensor<2x16xf32>

// OTHER: linear cannot run on 'vta': the target has no such mapping
