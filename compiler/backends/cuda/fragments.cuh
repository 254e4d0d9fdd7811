// Tiles that a block holds in registers, laid out as tensor cores hold their sums. A warp has 16 rows
// of each band. Of every 8 columns, a thread has two in the rows `lane / 4` and `lane / 4 + 8`.
#pragma once

#include "roles.cuh"
#include "tensor_cores.cuh"

ACCC_INLINE void round_pair(float16* to, const float (&x)[2]) {
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(*reinterpret_cast<uint32*>(to)) : "f"(x[0]), "f"(x[1]));
}
ACCC_INLINE void round_pair(bfloat16* to, const float (&x)[2]) {
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(*reinterpret_cast<uint32*>(to)) : "f"(x[0]), "f"(x[1]));
}

ACCC_INLINE void round_pair(float8_e4m3fn* to, const float (&x)[2]) {
  *reinterpret_cast<uint16*>(to) = round_to_float8(x[0], x[1]);
}
template <class Byte> ACCC_INLINE void round_pair(Byte* to, const float (&x)[2]) {
  const float four[4] = {x[0], x[1]};
  *reinterpret_cast<uint16*>(to) = saturated(to, four);
}

// The four threads of a row each have a pair of every 8 columns, and trade them for 16 bytes on end.
template <class T> ACCC_INLINE void gather_run(T* run, const T* pairs) {
  uint32* const words = reinterpret_cast<uint32*>(run);
  const uint16* const halves = reinterpret_cast<const uint16*>(pairs);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if constexpr (sizeof(T) == 2) words[i] = reinterpret_cast<const uint32*>(pairs)[2 * i];
    else words[i] = halves[4 * i] | uint32(halves[4 * i + 2]) << 16;
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2)
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      uint32 &low = words[i * (3 - distance)], &high = words[i * (3 - distance) + distance];
      const bool upper = threadIdx.x & distance;
      const uint32 other = __shfl_xor_sync(0xffffffffu, upper ? low : high, distance);
      low = upper ? other : low;
      high = upper ? high : other;
    }
  if (sizeof(T) == 1) {
    const uint32 w[4] = {words[0], words[1], words[2], words[3]};
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = __byte_perm(w[i % 2 * 2], w[i % 2 * 2 + 1], i / 2 ? 0x7632 : 0x5410);
  }
}

template <class T, int ROWS, int COLUMNS> struct SharedTile : Operand<ROWS, COLUMNS * sizeof(T)> {
  uint32 address;

  ACCC_INLINE explicit SharedTile(uint32 at) : address(at) {}
  ACCC_INLINE uint32 chunk(int row, int number) const { return address + this->offset(row, number); }
  ACCC_INLINE uint32 word(int row, int column) const {
    uint32 x;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(x) : "r"(chunk(row, column / 4) + column % 4 * 4)
                 : "memory");
    return x;
  }
};

// Contractions of DEPTH terms, by WARPS warps. The left operand is in shared memory or in fragments.
// The right one is in shared memory, where its rows are the result's columns unless it is TRANSPOSED.

template <class Wgmma, int WARPS, int DEPTH, bool TRANSPOSED> struct GroupContraction {
  template <class T, int M, int K>
  static ACCC_INLINE uint64 left(const SharedTile<T, M, K>& a, int band, int k) {
    return a.descriptor(a.address, warp_number() / 4 * 64, 0) + a.unswizzled(band * WARPS * 16, k * 2) / 16;
  }
  template <class T, int BANDS, int SIZE>
  static ACCC_INLINE auto& left(T (&a)[BANDS][SIZE], int band, int k) {
    return reinterpret_cast<const uint32(&)[4]>(a[band][k / 2]);
  }

  template <class T, int M, int K> static ACCC_INLINE void pin(const SharedTile<T, M, K>&) {}
  template <class T, int BANDS, int SIZE> static ACCC_INLINE void pin(T (&x)[BANDS][SIZE]) {
#pragma unroll
    for (int i = 0; i < BANDS * SIZE * int(sizeof(T)) / 4; ++i)
      if constexpr (sizeof(T) == 4) pin_register(x[i / SIZE][i % SIZE]);
      else pin_register(reinterpret_cast<int*>(x)[i]);
  }

  // Unless `add` is set, the sums start from 0.
  template <int BANDS, int SUMS, class A, class B>
  static ACCC_INLINE void run(float (&d)[BANDS][SUMS], A& a, const B& b, bool add) {
    const uint64 first = TRANSPOSED ? b.transposed_descriptor(b.address) : b.descriptor(b.address, 0, 0);
    pin(a);
    if (add) pin(d);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int k = 0; k < DEPTH; k += 16)
#pragma unroll
      for (int band = 0; band < BANDS; ++band) {
        const uint32 offset = TRANSPOSED ? b.unswizzled(k, 0) : b.unswizzled(0, k * 2);
        Wgmma::step(d[band], left(a, band, k), first + offset / 16, add || k);
      }
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin(d);
  }
};

template <class Mma, int WARPS, int DEPTH, bool TRANSPOSED> struct WarpContraction {
  // Each tells whether a thread's two terms are neighbours, as fragments of 32 bits hold them.
  template <class T, int M, int K>
  static ACCC_INLINE bool left(uint32 (&x)[4], const SharedTile<T, M, K>& a, int band, int k) {
    const int row = (band * WARPS + threadIdx.x / 32) * 16 + threadIdx.x % 16;
    load_matrices(x, a.chunk(row, k * sizeof(T) / 16 + threadIdx.x / 16 % 2));
    return false;
  }
  template <class T, int BANDS, int SIZE>
  static ACCC_INLINE bool left(uint32 (&x)[4], T (&a)[BANDS][SIZE], int band, int k) {
    const uint32* const words = reinterpret_cast<const uint32*>(&a[band][k / 2]);
    constexpr bool wide = sizeof(T) == 4;
    x[0] = words[0], x[1] = words[1 + wide], x[2] = words[2 - wide], x[3] = words[3];
    return wide;
  }

  // Two instructions' columns, from `n` on.
  template <class T, int R, int C>
  static ACCC_INLINE void right(uint32 (&w)[4], const SharedTile<T, R, C>& b, int k, int n, bool paired) {
    const int lane = threadIdx.x % 32;
    if (!TRANSPOSED && !paired) {
      load_matrices(w, b.chunk(n + lane / 16 * 8 + lane % 8, k * sizeof(T) / 16 + lane / 8 % 2));
    } else if (sizeof(T) == 2) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                   : "r"(b.chunk(k + lane % 16, n / 8 + lane / 16)) : "memory");
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int term = k + (paired ? lane % 4 * 2 + i % 2 : lane % 4 + i % 2 * 4);
        const int column = n + i / 2 * 8 + lane / 4;
        w[i] = TRANSPOSED ? b.word(term, column) : b.word(column, term);
      }
    }
  }

  template <int BANDS, int SUMS, class A, class T, int R, int C>
  static ACCC_INLINE void run(float (&d)[BANDS][SUMS], A& a, const SharedTile<T, R, C>& b) {
#pragma unroll
    for (int k = 0; k < DEPTH; k += 32 / sizeof(T)) {
      uint32 x[BANDS][4], w[4];
      bool paired;
#pragma unroll
      for (int band = 0; band < BANDS; ++band) paired = left(x[band], a, band, k);
#pragma unroll
      for (int n = 0; n < 2 * SUMS; n += 16) {
        right(w, b, k, n, paired);
#pragma unroll
        for (int i = 0; i < 2 * BANDS; ++i)
          Mma::step(reinterpret_cast<float(&)[4]>(d[i / 2][n / 2 + i % 2 * 4]), x[i / 2],
                    w[i % 2 * 2], w[i % 2 * 2 + 1]);
      }
    }
    __syncwarp();  // one lane gives the stage back for all
  }
};
