// RUN: accc-opt %s -p 'accel-map-leaves{objective=time machine="{\"cores\": 2, \"array\": 4, \"dataflow\": \"c / k\", \"levels.local.size\": 512}"}' | filecheck %s

func.func @main(%x: tensor<16x8xf32, #accel.at<0>>, %w: tensor<8x4xf32, #accel.at<512>>) -> tensor<16x4xf32, #accel.at<1024>> {
  %y = looptree.nest [m = 16, n = 4] reduce [k = 8] : tensor<16x4xf32, #accel.at<1024>> {
    %a = looptree.view %x as [16, 8] at [m, k] : !looptree.tile<f32>
    %b = looptree.view %w as [8, 4] at [k, n] : !looptree.tile<f32>
    %out = looptree.output 0 as [16, 4] at [m, n] : !looptree.tile<f32>
    accel.invoke mac value 0.0 %a, %b into %out
  }
  func.return %y : tensor<16x4xf32, #accel.at<1024>>
}

// CHECK:     looptree.for m step 8 as unit {
// CHECK-DAG: accel.buffer like %a in local
// CHECK-DAG: accel.buffer like %b in local
// CHECK-DAG: accel.buffer like %out in local
// CHECK:     accel.invoke mac {{.*}} mapping "{{.*}}k:4@rows n:4@columns"
// CHECK:     to %out on drain
