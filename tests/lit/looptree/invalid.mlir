// RUN: %cases | filecheck %s

// CHECK: a dimension is declared twice
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [i = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, i] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
  }
  func.return
}

// -----

// CHECK: outputs must name each result, and no other
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    %more = looptree.output 1 as [4] at [i] : !looptree.tile<f32>
  }
  func.return
}

// -----

// CHECK: the output leaves its tensor
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 5] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [0, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
  }
  func.return
}

// -----

// CHECK: the view leaves its tensor, so it needs a fill
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i + 1, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
  }
  func.return
}

// -----

// CHECK: j is not a dimension of this nest
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, j] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
  }
  func.return
}

// -----

// CHECK: cannot be seen as [5]
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    %b = looptree.view %x as [5] at [i] : !looptree.tile<f32>
  }
  func.return
}

// -----

// CHECK: each indirect index needs a name of its own and an integer tile
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    %b = looptree.view %x as [12] at [j] where [j] is %a : !looptree.tile<f32>
  }
  func.return
}

// -----

// CHECK: a buffer is `like` or `over`
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    %b = looptree.buffer in shared : !looptree.tile<f32>
  }
  func.return
}

// -----

// CHECK: the step must be positive, not 0
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    looptree.for i step 0 {
    }
  }
  func.return
}

// -----

// CHECK: a loop is sequential, pipelined, unrolled, grid, thread, simd, unit; not backwards
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    looptree.for i step 1 as backwards {
    }
  }
  func.return
}

// -----

// CHECK: only a pipelined loop has stages
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    looptree.for i step 1 stages 2 {
    }
  }
  func.return
}

// -----

// CHECK: the reduction over k is ordered, so it cannot run in parallel
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] ordered : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    looptree.for k step 1 as grid {
    }
  }
  func.return
}

// -----

// CHECK: a loop bound must be a single integer here
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    looptree.for k from %a step 1 {
    }
  }
  func.return
}

// -----

// CHECK: carried tiles must be passed on, and returned
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    looptree.for k step 1 {
      looptree.yield %out
    }
  }
  func.return
}

// -----

// CHECK: a view cannot be written
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    looptree.copy %out to %a
  }
  func.return
}

// -----

// CHECK: the target does not use k, which a source uses
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    looptree.copy %a to %out
  }
  func.return
}

// -----

// CHECK: the reduction over k is already complete
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    looptree.accumulate %out from 0.0 {
    } then {
      looptree.for k step 1 {
      }
    }
  }
  func.return
}

// -----

// CHECK: a contraction has two inputs
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    looptree.contract %a into %out
  }
  func.return
}

// -----

// CHECK: cannot reduce by div
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    looptree.reduce div %a into %out
  }
  func.return
}

// -----

// CHECK: the body must take (f32), not (f16)
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    looptree.map %out into %out {
    ^bb0(%v: f16):
      nn.yield %v
    }
  }
  func.return
}

// -----

// CHECK: a barrier cannot be inside a thread loop
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    looptree.for i step 1 as thread {
      looptree.barrier
    }
  }
  func.return
}

// -----

// CHECK: concurrency needs at least two tasks
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    looptree.concurrent {
    }
  }
  func.return
}

// -----

// CHECK: a channel holds at least one tile
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    %c = looptree.channel depth 0 : !looptree.fifo<f32>
  }
  func.return
}

// -----

// CHECK: the channel has another format
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    %c = looptree.channel depth 1 : !looptree.fifo<i8>
    looptree.send %a to %c
  }
  func.return
}

// -----

// CHECK: a view cannot be written
func.func @main(%x: tensor<4x3xf32>) {
  %y = looptree.nest [i = 4] reduce [k = 3] : tensor<4xf32> {
    %a = looptree.view %x as [4, 3] at [i, k] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    %c = looptree.channel depth 1 : !looptree.fifo<f32>
    looptree.receive %a from %c
  }
  func.return
}

// -----

// CHECK: looptree.barrier must be inside a looptree.nest
looptree.barrier

// -----

func.func @main(%x: tensor<2xf32>) -> tensor<4xf32> {
  %part = looptree.nest [i = 2] : tensor<4xf32> {
    %in = looptree.view %x as [2] at [i] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i] : !looptree.tile<f32>
    looptree.copy %in to %out
  }
  %same = looptree.nest [i = 2] : tensor<4xf32> {
    %in = looptree.view %x as [2] at [i] : !looptree.tile<f32>
    %out = looptree.output 0 as [4] at [i + 1] : !looptree.tile<f32>
    looptree.copy %in to %out
  }
  %whole = looptree.join %part, %same : tensor<4xf32>
  func.return %whole : tensor<4xf32>
}
// CHECK: the parts of a join are results that lie end to end along one axis
