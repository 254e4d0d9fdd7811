// RUN: accc-opt %s --seed-weights -p convert-nn-to-looptree,looptree-pack-operands,looptree-tile-gpu,cuda-specialise-warps | filecheck %s

func.func @main(%x: tensor<65536x256xf16>) -> tensor<65536x256xf16> {
  %w = nn.weight "matrix" : tensor<256x256xf16>
  %y = nn.matmul %x by %w in f32 : tensor<65536x256xf16>
  func.return %y : tensor<65536x256xf16>
}

// The producer has the last warp. There are more tiles than multiprocessors, so both roles persist.
// CHECK:      %a_stages, %b_stages = cuda.pipeline stages 4 :
// CHECK-NEXT: looptree.concurrent {
// CHECK-NEXT:   cuda.warps 16 to 17 {
// CHECK-NEXT:     cuda.persistent {
// CHECK:            looptree.for k step 64 {
// CHECK-NEXT:         looptree.send %a to %a_stages
// CHECK-NEXT:         looptree.send %b to %b_stages
// CHECK:        cuda.warps 0 to 16 {
// CHECK-NEXT:     cuda.persistent {
// CHECK:            looptree.receive %a_tile from %a_stages
// CHECK:            looptree.contract %a_tile, %b_tile into %acc on wgmma_tma
