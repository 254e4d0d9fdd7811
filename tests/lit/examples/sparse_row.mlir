// RUN: %roundtrip
// A sparse matrix in CSR times a dense one. Each row's loop takes its bounds from the row
// pointers, and the dense matrix is read through the column indices.

func.func @main(%pointers: tensor<4xi32>, %columns: tensor<5xi32>, %values: tensor<5xf32>, %dense: tensor<6x2xf32>) -> tensor<3x2xf32> {
  %y = looptree.nest [row = 3, n = 2] reduce [entry = 5] : tensor<3x2xf32> {
    %begin = looptree.view %pointers as [4] at [row] : !looptree.tile<i32>
    %end = looptree.view %pointers as [4] at [row + 1] : !looptree.tile<i32>
    %index = looptree.view %columns as [5] at [entry] : !looptree.tile<i32>
    %a = looptree.view %values as [5] at [entry] : !looptree.tile<f32>
    %b = looptree.view %dense as [6, 2] at [column, n] where [column] is %index : !looptree.tile<f32>
    %out = looptree.output 0 as [3, 2] at [row, n] : !looptree.tile<f32>
    looptree.for row step 1 as grid {
      looptree.accumulate %out from 0.0 {
        looptree.for entry from %begin to %end step 1 {
          looptree.contract %a, %b into %out
        }
      } then {
      }
    }
  }
  func.return %y : tensor<3x2xf32>
}

// CHECK: at [column, n] where [column] is %index
// CHECK: looptree.for entry from %begin to %end step 1 {
