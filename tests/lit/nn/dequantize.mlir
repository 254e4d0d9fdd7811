// RUN: accc-opt %s --split-input-file --verify-diagnostics | filecheck %s

%codes = nn.weight "codes" : tensor<32x8xui8>
%scales = nn.weight "scales" : tensor<2x8xf16>
%zeros = nn.weight "zeros" : tensor<1x1xui8>
%table = nn.weight "table" : tensor<16xf32>
%w = nn.dequantize %codes bits 4 axis 0 blocks [32, 1] scales %scales zeros %zeros table %table : tensor<63x8xf16>
// CHECK: nn.dequantize %codes bits 4 axis 0 blocks [32, 1] scales %scales zeros %zeros table %table : tensor<63x8xf16>

// -----

%codes = nn.weight "codes" : tensor<32x8xui8>
%scales = nn.weight "scales" : tensor<2x8xf16>
%w = nn.dequantize %codes bits 2 axis 0 blocks [32, 1] scales %scales zeros %scales : tensor<64x8xf16>
// CHECK: the codes must have shape [16, 8], not [32, 8]
