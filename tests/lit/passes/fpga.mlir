// RUN: accc-opt %s -p 'convert-nn-to-looptree,looptree-lay-out-fpga' | filecheck %s --check-prefix=LAID
// RUN: accc-opt %s -p 'convert-nn-to-looptree,looptree-lay-out-fpga,looptree-explore-fpga{design="2x3x4-v4"}' | accc-opt | filecheck %s
// RUN: accc-opt %s -p 'convert-nn-to-looptree,looptree-lay-out-fpga,looptree-explore-fpga{board="stratix5" design="64x64x4"}' --verify-diagnostics | filecheck %s --check-prefix=FULL

func.func @main(%a: tensor<20x10xf32>, %b: tensor<10x7xf32>) -> tensor<20x7xf32> {
  %y = nn.matmul %a by %b in f32 : tensor<20x7xf32>
  func.return %y : tensor<20x7xf32>
}

// The second operand is transposed, so that both have the reduction last.
// LAID:      accc.op = "pack"} : tensor<7x10xf32>
// LAID:      looptree.view %a as [20, 10] at [m, k]
// LAID-NEXT: as [7, 10] at [n, k]

// CHECK:      threads 1
// CHECK:      looptree.nest [g = 1, m = 20, n = 7] reduce [k = 12]
// CHECK-NEXT:   looptree.view %a as [20, 10] at [m, k] fill 0.0
// CHECK:        %a_words = looptree.channel depth 512
// CHECK:        looptree.concurrent {
// CHECK:          looptree.send {{.*}} to %a_words
// CHECK:        } and {
// CHECK:          looptree.send {{.*}} to %b_words
// CHECK:        } and {
// CHECK:          as pipelined stages 2 {
// CHECK:          %sums = looptree.buffer over [m, n] in local banks 6
// CHECK:          looptree.receive
// CHECK:            looptree.for m step 2 as pipelined {
// CHECK-NEXT:         looptree.for n step 3 as pipelined {
// CHECK-NEXT:           looptree.for m step 1 as unit {
// CHECK-NEXT:             looptree.for n step 1 as unit {
// CHECK-NEXT:               looptree.contract %a_tile, %b_tile into %sums on systolic
// CHECK:          looptree.send %sums to %results
// CHECK:        } and {
// CHECK:          looptree.receive %word from %results

// FULL: DSPs, and stratix5 has 256 that can be used
