// RUN: accc-opt %s --seed-weights -p 'accel-encode-calls{target=vta},accel-tile-calls{target=vta}' | filecheck %s

func.func @main(%x: tensor<512x256xf32>) -> (tensor<512x256xf32>, tensor<512x256xf32>) {
  %w = nn.weight "w" : tensor<256x256xf32>
  %b = nn.weight "b" : tensor<256xf32>
  %y = accel.call linear %x, %w, %b on "vta" options {relu = true} : tensor<512x256xf32>
  %z = accel.call linear %x, %w, %b on "vta" options {relu = false} : tensor<512x256xf32>
  func.return %y, %z : tensor<512x256xf32>, tensor<512x256xf32>
}

// All weights fit, so they are loaded once, outside the loop over rows.
// CHECK: accel.call linear {{.*}} tiles "@1 m:{{[0-9]+}} {{.*}}"
