// A Hopper product whose first operand passes through registers, where a prologue changes it.
#pragma once

#include "hopper.cuh"

// `a * b + c` for LANES 16-bit floats, two at a time, or zeros unless they are `present`.
#define ACCC_PAIRS(NAME, TYPE, INSTRUCTION)                                                  \
  template <int LANES>                                                                       \
  ACCC_INLINE void NAME(TYPE* to, bool present, const TYPE* a, const TYPE* b,                \
                        const TYPE* c = nullptr) {                                           \
    _Pragma("unroll") for (int i = 0; i < LANES / 2; ++i) {                                  \
      auto word = [&](const TYPE* x) { return reinterpret_cast<const uint32*>(x)[i]; };      \
      uint32 y;                                                                              \
      asm(INSTRUCTION " %0, %1, %2, %3;" : "=r"(y)                                           \
          : "r"(word(a)), "r"(word(b)), "r"(c ? word(c) : 0x80008000u));                     \
      reinterpret_cast<uint32*>(to)[i] = present ? y : 0;                                    \
    }                                                                                        \
  }
ACCC_PAIRS(multiply_add, float16, "fma.rn.f16x2")
ACCC_PAIRS(multiply_add, bfloat16, "fma.rn.bf16x2")
ACCC_PAIRS(multiply_add_relu, float16, "fma.rn.relu.f16x2")
ACCC_PAIRS(multiply_add_relu, bfloat16, "fma.rn.relu.bf16x2")

// A thread holds a quarter of each of its rows, in one piece. That is not the order in which wgmma
// takes a row, so the weights' channels are packed in the order that results.
template <class Wgmma, int M, int N, int ROW_BYTES, int GROUPS>
struct PrologueProduct : Sums<M, N, GROUPS> {
  using S = Sums<M, N, GROUPS>;
  static constexpr int WORDS = ROW_BYTES / 16;

  static ACCC_INLINE void load_quarter(uint32 (&to)[WORDS], uint32 tile, int row) {
    const int byte = threadIdx.x % 4 * (ROW_BYTES / 4);
    if constexpr (WORDS == 2) {
      const uint32 place = tile + Operand<M, ROW_BYTES>::offset(row, byte / 16) + byte % 16;
      asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "r"(place));
    } else {
#pragma unroll
      for (int i = 0; i < WORDS; i += 4)
        asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[i]), "=r"(to[i + 1]), "=r"(to[i + 2]), "=r"(to[i + 3])
                     : "r"(tile + Operand<M, ROW_BYTES>::offset(row, byte / 16 + i / 4)));
    }
  }

  // `fetch` loads a step's other operands, one step ahead, and gives a sum of some of them.
  // `change` then updates `rows` in place.
  template <class R, class Rows, class Fetch, class Change>
  ACCC_INLINE void run(R& ring, int steps, uint32 b_offset, Rows& rows, Fetch fetch, Change change) {
    auto& words = reinterpret_cast<uint32(&)[S::BANDS][2][WORDS]>(rows);
    const int row = S::band(0) + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
    // A step is shorter than a load from L2, so the warp first brings all steps' operands into L1.
    // The sleep, which hardly ever happens, keeps those loads from being removed.
    if (steps > 2) {
      float seen = 0;
#pragma unroll 4
      for (int step = threadIdx.x % 32 / 4; step < steps; step += 8) seen += fetch(step);
      if (seen == 1e-30f) asm volatile("nanosleep.u32 0;");
      __syncwarp();
    }
    fetch(0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      ring.await_data();
#pragma unroll
      for (int i = 0; i < 2 * S::BANDS; ++i)
        load_quarter(words[i / 2][i % 2], ring.stage(), row + i / 2 * 64 + i % 2 * 8);
      change(step);
      if (step + 1 < steps) fetch(step + 1);
      uint32 a[WORDS / 2][S::BANDS][4];
#pragma unroll
      for (int s = 0; s < WORDS / 2; ++s)
#pragma unroll
        for (int i = 0; i < 4 * S::BANDS; ++i) {
          a[s][i / 4][i % 4] = words[i / 4][i % 2][2 * s + i / 2 % 2];
          asm volatile("" : "+r"(a[s][i / 4][i % 4])::"memory");
        }
      const uint64 b = Operand<N, ROW_BYTES>::descriptor(ring.stage() + b_offset, 0, 0);
      S::pin(this->d);
      S::begin();
#pragma unroll
      for (int s = 0; s < WORDS / 2; ++s)
#pragma unroll
        for (int i = 0; i < S::BANDS; ++i) Wgmma::step(this->d[i], a[s][i], b + 2 * s, step || s);
      S::commit();
      S::template wait<0>();
      S::pin(this->d);
      release(ring.empty());
      ring.advance();
    }
  }
};
