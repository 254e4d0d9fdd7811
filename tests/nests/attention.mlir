// Attention with an online softmax, by hand: two contractions in one nest, and carried tiles.
// Every size is ragged, so that guards are tested too.

!tile = !looptree.tile<f32>

func.func @main(%queries: tensor<3x50x24xf32>, %keys: tensor<3x70x24xf32>, %values: tensor<3x70x20xf32>) -> tensor<3x50x20xf32> {
  %y = looptree.nest [h = 3, i = 50, e = 20] reduce [j = 70, d = 24] threads 128 : tensor<3x50x20xf32> {
    %q = looptree.view %queries as [3, 50, 24] at [h, i, d] : !tile
    %k = looptree.view %keys as [3, 70, 24] at [h, j, d] : !tile
    %v = looptree.view %values as [3, 70, 20] at [h, j, e] : !tile
    %out = looptree.output 0 as [3, 50, 20] at [h, i, e] : !tile
    looptree.for h step 1 as grid {
      looptree.for i step 32 as grid {
        %q_tile = looptree.buffer over [h, i, d] in shared : !tile
        looptree.copy %q to %q_tile
        %lowest = looptree.buffer over [h, i] in shared : !tile
        %total = looptree.buffer over [h, i] in shared : !tile
        %sums = looptree.buffer over [h, i, e] in shared : !tile
        looptree.map into %lowest {
          %x = nn.literal -1.0e30 : f32
          nn.yield %x
        }
        looptree.map into %total {
          %x = nn.literal 0.0 : f32
          nn.yield %x
        }
        looptree.map into %sums {
          %x = nn.literal 0.0 : f32
          nn.yield %x
        }
        %peak, %weighted = looptree.for j step 32 carry %lowest, %sums : !tile, !tile {
        ^bb0(%old: !tile, %acc: !tile):
          %k_tile = looptree.buffer like %k in shared : !tile
          looptree.copy %k to %k_tile
          %scores = looptree.buffer over [h, i, j] in shared : !tile
          looptree.map into %scores {
            %x = nn.literal 0.0 : f32
            nn.yield %x
          }
          looptree.contract %q_tile, %k_tile into %scores
          %new = looptree.buffer over [h, i] in shared : !tile
          looptree.copy %old to %new
          looptree.reduce max %scores into %new
          looptree.map %scores, %new into %scores {
          ^bb1(%s: f32, %m: f32):
            %below = nn.scalar sub %s, %m : f32
            %p = nn.scalar exp %below : f32
            nn.yield %p
          }
          looptree.map %total, %old, %new into %total {
          ^bb1(%t: f32, %before: f32, %m: f32):
            %drop = nn.scalar sub %before, %m : f32
            %factor = nn.scalar exp %drop : f32
            %scaled = nn.scalar mul %t, %factor : f32
            nn.yield %scaled
          }
          looptree.reduce add %scores into %total
          looptree.map %acc, %old, %new into %acc {
          ^bb1(%a: f32, %before: f32, %m: f32):
            %drop = nn.scalar sub %before, %m : f32
            %factor = nn.scalar exp %drop : f32
            %scaled = nn.scalar mul %a, %factor : f32
            nn.yield %scaled
          }
          looptree.contract %scores, %v into %acc
          looptree.yield %new, %acc
        }
        looptree.map %weighted, %total into %out {
        ^bb0(%a: f32, %t: f32):
          %mean = nn.scalar div %a, %t : f32
          nn.yield %mean
        }
      }
    }
  }
  func.return %y : tensor<3x50x20xf32>
}
