// RUN: accc-opt %s -p 'nn-assign-formats{format=float16},nn-place-state' | filecheck %s
// RUN: accc-opt %s -p 'nn-place-state{whole=true},convert-nn-to-looptree,looptree-concatenate-in-place,looptree-cache-in-place' | filecheck %s --check-prefix=JOINED
// RUN: sed 's/, axes = {past = 1}//' %s | accc-opt -p 'nn-place-state{whole=true}' | filecheck %s --check-prefix=PLAIN

func.func @main(%x: tensor<2x1x8xf32>, %past: tensor<2x6x8xf32>) -> (tensor<2x1x8xf32>, tensor<2x1x8xf32>) attributes {accc.inputs = ["x", "past"], accc.outputs = ["y", "present"], accc.state = {pairs = {past = "present"}, axes = {past = 1}}} {
  %new = nn.elementwise %x : tensor<2x1x8xf32> {
  ^bb0(%a: f32):
    %b = nn.scalar tanh %a : f32
    nn.yield %b
  }
  %all = nn.concat %past, %new axis 1 : tensor<2x7x8xf32>
  %y = nn.reduce add %all axes [1] in f32 : tensor<2x1x8xf32>
  func.return %y, %new : tensor<2x1x8xf32>, tensor<2x1x8xf32>
}

// CHECK: @main(%x: tensor<2x1x8xf32>, %past: tensor<2x6x8xf16>) -> (tensor<2x1x8xf32>, tensor<2x1x8xf16>)

// PLAIN: return %y, %new

// JOINED: @main(%x: tensor<2x1x8xf32>, %past: tensor<2x7x8xf32>) -> (tensor<2x1x8xf32>, tensor<2x7x8xf32>)
// JOINED: looptree.join %past, %{{.*}} : tensor<2x7x8xf32>
