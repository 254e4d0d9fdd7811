// RUN: %roundtrip

func.func @main(%x: tensor<64xf32>) -> tensor<64xf32> {
  %y = looptree.nest [i = 64] threads 64 blocks_per_sm 2 : tensor<64xf32> {
    cuda.launch blocks 1 shared 512
    %in = looptree.view %x as [64] at [i] : !looptree.tile<f32>
    %out = looptree.output 0 as [64] at [i] : !looptree.tile<f32>
    %stages = cuda.pipeline stages 2 barriers 256 : !looptree.fifo<f32>
    looptree.concurrent {
      cuda.warps 1 to 2 registers 40 {
        cuda.persistent {
          looptree.send %in to %stages
          cuda.prefetch %in
        }
      }
    } and {
      cuda.warps 0 to 1 {
        %tile = cuda.shared over [i] at 0 layout row_major pitch 64 stride 128 : !looptree.tile<f32>
        looptree.receive %tile from %stages
        looptree.copy %tile to %out
      }
    }
  }
  func.return %y : tensor<64xf32>
}

// CHECK: looptree.nest [i = 64] threads 64 blocks_per_sm 2
// CHECK: cuda.launch blocks 1 shared 512
// CHECK: %stages = cuda.pipeline stages 2 barriers 256 : !looptree.fifo<f32>
// CHECK: cuda.warps 1 to 2 registers 40 {
// CHECK-NEXT: cuda.persistent {
// CHECK: cuda.prefetch %in
// CHECK: %tile = cuda.shared over [i] at 0 layout row_major pitch 64 stride 128
