// RUN: %cases | filecheck %s

// CHECK: a fetch goes from DRAM to an #accel.at tensor
func.func @main(%m: tensor<2x3xf32>) {
  %y = accel.fetch %m : tensor<2x3xf32>
  func.return
}

// -----

// CHECK: accel.spill keeps the shape and format
func.func @main(%m: tensor<2x3xf32>) {
  %y = accel.fetch %m : tensor<2x3xf32, #accel.at<0>>
  %z = accel.spill %y : tensor<6xf32>
  func.return
}

// -----

// CHECK: j is not a dimension of this nest
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    %b = accel.buffer over [j] at 0 : !looptree.tile<f32>
  }
  func.return
}

// -----

// CHECK: partial results are declared outside all loops
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    looptree.for i step 1 {
      %p = accel.partials like %out : !looptree.tile<f32>
    }
  }
  func.return
}

// -----

// CHECK: DMA cannot go from DRAM to DRAM
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    %p = accel.partials like %out : !looptree.tile<f32>
    accel.dma %p to %out
  }
  func.return
}

// -----

// CHECK: DMA needs the same indices on both sides
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    %b = accel.buffer over [k, i] : !looptree.tile<f32>
    accel.dma %a to %b
  }
  func.return
}

// -----

// CHECK: the operands of mac must be on chip
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    accel.invoke mac %a, %a into %out
  }
  func.return
}

// -----

// CHECK: wrong operands for fill
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    accel.invoke fill into %out
  }
  func.return
}

// -----

// CHECK: the instruction is fill, mask, mac, reduce, vector; not fft
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    accel.invoke fft into %out
  }
  func.return
}

// -----

// CHECK: a visit is first, not_first, last, not_last; not sometimes
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    accel.when sometimes {
    }
  }
  func.return
}
