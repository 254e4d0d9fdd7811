// RUN: accc-opt %s -p 'convert-nn-to-looptree,looptree-shoehorn{capacity=64}' | filecheck %s
// RUN: accc-opt %s -p 'convert-nn-to-looptree,looptree-shoehorn{capacity=11}' --verify-diagnostics | filecheck %s --check-prefix=SMALL

func.func @main(%a: tensor<2x2xf32>, %b: tensor<2x2xf32>) -> tensor<2x2xf32> {
  %y = nn.matmul %a by %b in f32 : tensor<2x2xf32> loc("product")
  func.return %y : tensor<2x2xf32>
}

// Three elements on chip load both inputs twice, four load one twice, and seven load all once.
// CHECK: menu [resident [] space [12, 16, 28] traffic [80, 64, 48]]

// SMALL: a buffer of 11 bytes is too small for 'product'; the smallest that works is --set buffer=12
