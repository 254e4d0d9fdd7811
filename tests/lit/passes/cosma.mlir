// RUN: accc-opt %s -p 'convert-nn-to-looptree,looptree-shoehorn{capacity=300},accel-cosma{capacity=300}' | filecheck %s
// RUN: accc-opt %s -p 'convert-nn-to-looptree,accel-cosma{capacity=300}' --verify-diagnostics | filecheck %s --check-prefix=MENU

func.func @main(%x: tensor<4x4xf32>) -> (tensor<4x4xf32>, tensor<4x4xf32>) {
  %y = nn.transpose %x [1, 0] : tensor<4x4xf32> loc("turn")
  %z = nn.matmul %y by %x in f32 : tensor<4x4xf32>
  func.return %y, %z : tensor<4x4xf32>, tensor<4x4xf32>
}

// The input comes in once, and each result leaves once.
// CHECK: accc.schedule = {traffic = 192 : i64, lower_bound = 192 : i64, stop_reason = "the plan meets the bound", capacity = 300 : i64, layer_by_layer_bytes = 320 : i64}
// CHECK: [[X:%.*]] = accel.fetch %x : tensor<4x4xf32, #accel.at<{{.*}}>>
// CHECK: %y = looptree.nest [d0 = 4, d1 = 4] space {{.*}} : tensor<4x4xf32, #accel.at<{{.*}}>>
// CHECK: [[Y:%.*]] = accel.spill %y
// CHECK: looptree.view %y
// CHECK: looptree.view [[X]]
// CHECK: func.return [[Y]], %z

// MENU: in 'turn': COSMA schedules nn ops, and nests with a menu from looptree-shoehorn
