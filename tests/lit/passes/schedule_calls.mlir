// RUN: accc-opt %s --seed-weights -p 'accel-encode-calls{target=flexasr},accel-schedule-calls{target=flexasr}' | filecheck %s

func.func @main(%x: tensor<16x64xf32>) -> tensor<16x64xf32> {
  %w = nn.weight "w" : tensor<64x64xf32>
  %b = nn.weight "b" : tensor<64xf32>
  %y = accel.call linear %x, %w, %b on "flexasr" options {relu = true} : tensor<16x64xf32>
  %z = accel.call linear %y, %w, %b on "flexasr" options {relu = false} : tensor<16x64xf32>
  func.return %z : tensor<16x64xf32>
}

// The first result stays in the global buffer, and never crosses to the host.
// CHECK:     accel.call linear {{.*}} addresses [-1, -1, -1, [[AT:[0-9]+]]]
// CHECK-NOT: crossing
// CHECK:     accel.call linear {{.*}} addresses {{.}}[[AT]], -1, -1, -1]
// CHECK-NOT: crossing
