// Hopper's products: a warp fills a ring of stages by TMA, and groups of four warps run wgmma.
#pragma once

#include "tensor_cores.cuh"

ACCC_INLINE int warp_number() { return __shfl_sync(0xffffffffu, threadIdx.x / 32, 0); }
ACCC_INLINE bool elected() {
  uint32 leader;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(leader));
  return leader;
}
template <int THREADS> ACCC_INLINE void sync_multipliers() {
  asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory");
}
template <int COUNT> ACCC_INLINE void give_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> ACCC_INLINE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Each stage has two barriers: `full` counts the bytes that arrive, and `empty` the warps that are
// done with it. The copying warp and the multiplying warps each walk the ring with their own copy.
template <int STAGES, int STAGE_BYTES> struct Ring {
  uint32 stages, barriers, slot = 0, lap = 0;

  ACCC_INLINE Ring(uint32 base, uint32 barrier_offset, int warps)
      : stages(base), barriers(base + barrier_offset) {
    if (threadIdx.x < 2 * STAGES) {
      init_barrier(barriers + threadIdx.x * 8, threadIdx.x % 2 ? warps : 1);
      publish_barriers();
    }
    __syncthreads();
  }

  ACCC_INLINE uint32 stage() const { return stages + slot * STAGE_BYTES; }
  ACCC_INLINE uint32 full() const { return barriers + slot * 16; }
  ACCC_INLINE uint32 empty() const { return full() + 8; }
  ACCC_INLINE void advance() {
    if (++slot == STAGES) slot = 0, lap ^= 1;
  }
  ACCC_INLINE void await_room() const { await_phase(empty(), lap ^ 1); }
  ACCC_INLINE void await_data() const { await_phase(full(), lap); }
  ACCC_INLINE void expect(uint32 bytes) const { expect_bytes(full(), bytes); }
};

// A tile of weights, which is stored just as shared memory holds it.
ACCC_INLINE void copy_bulk(uint32 to, const void* from, uint32 bytes, uint32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

// The sums of an M by N tile, whose rows GROUPS groups share. `Wgmma` is one instruction of 64 rows.
template <int M, int N, int GROUPS> struct Sums {
  static constexpr int BANDS = M / GROUPS / 64;
  float d[BANDS][N / 2];

  static ACCC_INLINE int band(int i) { return (warp_number() / 4 * BANDS + i) * 64; }
  static ACCC_INLINE void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
  static ACCC_INLINE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
  template <int PENDING> static ACCC_INLINE void wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  }
  // Keeps the compiler from moving uses of the sums across the asynchronous products.
  static ACCC_INLINE void pin(float (&sums)[BANDS][N / 2]) {
#pragma unroll
    for (int i = 0; i < BANDS; ++i)
#pragma unroll
      for (int j = 0; j < N / 2; ++j) asm volatile("" : "+f"(sums[i][j])::"memory");
  }

  // Run number `run` of the LANES columns that this thread holds of one of its rows.
  template <int LANES> ACCC_INLINE void take(float* to, int band, int half, int run) const {
#pragma unroll
    for (int i = 0; i < LANES; ++i) to[i] = d[band][(run * LANES / 2 + i / 2) * 4 + half * 2 + i % 2];
  }

  ACCC_INLINE void store(float* tile) const {
#pragma unroll
    for (int i = 0; i < BANDS; ++i)
#pragma unroll
      for (int j = 0; j < N / 8; ++j)
        store_fragment<N>(tile, band(i) + threadIdx.x / 32 % 4 * 16, j * 8, &d[i][4 * j]);
  }
};

// Both operands come from shared memory. A step is still running when the next one is issued.
template <class Wgmma, int M, int N, int ROW_BYTES, int GROUPS>
struct DenseProduct : Sums<M, N, GROUPS> {
  using S = Sums<M, N, GROUPS>;

  template <class R> ACCC_INLINE void run(R& ring, int steps, uint32 b_offset) {
    const uint32 a_offset = S::band(0) * ROW_BYTES;
    uint32 previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      ring.await_data();
      const uint64 a = Operand<M, ROW_BYTES>::descriptor(ring.stage() + a_offset, 0, 0);
      const uint64 b = Operand<N, ROW_BYTES>::descriptor(ring.stage() + b_offset, 0, 0);
      S::pin(this->d);
      S::begin();
#pragma unroll
      for (int byte = 0; byte < ROW_BYTES; byte += 32)
#pragma unroll
        for (int i = 0; i < S::BANDS; ++i)
          Wgmma::step(this->d[i], a + (i * 64 * ROW_BYTES + byte) / 16, b + byte / 16, step || byte);
      S::commit();
      S::template wait<1>();
      S::pin(this->d);
      if (step) release(previous);
      previous = ring.empty();
      ring.advance();
    }
    S::template wait<0>();
    S::pin(this->d);
    release(previous);
  }
};

// Float32 accuracy from three products: x w = high(x) high(w) + low(x) high(w) + x low(w), where
// high() is TF32. The last two are a thousand times smaller, so bfloat16 will do for them, and one
// instruction takes both, with a pair of factors in the place of each TF32 one. The weights arrive
// split; the inputs are split here. Tensor cores truncate their sums, so each step starts from zero
// and is added with rounding.
template <class Wgmma, int M, int N, int ROW_BYTES, int GROUPS>
struct CompensatedProduct : Sums<M, N, GROUPS> {
  using S = Sums<M, N, GROUPS>;
  static constexpr int SLICES = ROW_BYTES / 32;

  template <class R> ACCC_INLINE void run(R& ring, int steps, uint32 b_offset) {
    const int lane = threadIdx.x % 32, row = S::band(0) + threadIdx.x / 32 % 4 * 16 + lane % 16;
    float part[S::BANDS][N / 2];
#pragma unroll
    for (int i = 0; i < S::BANDS; ++i)
#pragma unroll
      for (int j = 0; j < N / 2; ++j) this->d[i][j] = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      ring.await_data();
      uint32 high[SLICES][S::BANDS][4], pairs[SLICES][S::BANDS][4];
#pragma unroll
      for (int s = 0; s < SLICES; ++s)
#pragma unroll
        for (int i = 0; i < S::BANDS; ++i) {
          const uint32 place = Operand<M, ROW_BYTES>::offset(row + i * 64, 2 * s + lane / 16);
          load_matrices(high[s][i], ring.stage() + place);
#pragma unroll
          for (int j = 0; j < 4; ++j) {  // the instruction ignores the last 13 bits of `high`
            const float x = __uint_as_float(high[s][i][j]);
            const float low = x - __uint_as_float(high[s][i][j] & 0xffffe000u);
            asm volatile("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;"
                         : "=r"(pairs[s][i][j]) : "f"(x), "f"(low) : "memory");
          }
        }
      const uint64 b = Operand<N, ROW_BYTES>::descriptor(ring.stage() + b_offset, 0, 0);
      S::pin(part);
      S::begin();
#pragma unroll
      for (int s = 0; s < SLICES; ++s)
#pragma unroll
        for (int i = 0; i < S::BANDS; ++i)
          Wgmma::Pairs::step(part[i], pairs[s][i], b + N * ROW_BYTES / 16 + 2 * s, s);
      S::begin();  // only instructions of one shape are in order without a fence
#pragma unroll
      for (int s = 0; s < SLICES; ++s)
#pragma unroll
        for (int i = 0; i < S::BANDS; ++i) Wgmma::step(part[i], high[s][i], b + 2 * s, true);
      S::commit();
      S::template wait<0>();
      S::pin(part);
      release(ring.empty());
      ring.advance();
#pragma unroll
      for (int i = 0; i < S::BANDS; ++i)
#pragma unroll
        for (int j = 0; j < N / 2; ++j) this->d[i][j] += part[i][j];
    }
  }
};

// Weights with two non-zeros in every four channels. Only the instruction's first operand can be
// sparse, so the tile is computed transposed. The places of the non-zeros follow their values, as
// one word for each thread.
template <class Wgmma, int M, int N, int ROW_BYTES, int GROUPS>
struct SparseProduct : Sums<N, M, GROUPS> {
  using S = Sums<N, M, GROUPS>;

  template <class R> ACCC_INLINE void run(R& ring, int steps, uint32 b_offset) {
    const uint32 first = S::band(0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      ring.await_data();
      const uint32 weights = ring.stage() + b_offset;
      uint32 places[S::BANDS];
#pragma unroll
      for (int i = 0; i < S::BANDS; ++i)
        asm volatile("ld.shared.b32 %0, [%1];" : "=r"(places[i])
                     : "r"(weights + N * 64 + (first + i * 64) * 8 + threadIdx.x % 128 * 4));
      const uint64 a = Operand<N, 64>::descriptor(weights + first * 64, 0, 0);
      const uint64 b = Operand<M, 128>::descriptor(ring.stage(), 0, 0);
      S::pin(this->d);
      S::begin();
#pragma unroll
      for (int i = 0; i < S::BANDS; ++i) {
        Wgmma::template step<0>(this->d[i], a + i * 256, b, places[i], step);
        Wgmma::template step<1>(this->d[i], a + i * 256 + 2, b + 4, places[i], true);
      }
      S::commit();
      S::template wait<0>();
      S::pin(this->d);
      release(ring.empty());
      ring.advance();
    }
  }

  ACCC_INLINE void store(float* tile) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < S::BANDS; ++i) {
      float* at = tile + lane % 4 * 2 * (N + 4) + S::band(i) + threadIdx.x / 32 % 4 * 16 + lane / 4;
#pragma unroll
      for (int j = 0; j < M / 2; ++j) at[(j / 4 * 8 + j % 2) * (N + 4) + j / 2 % 2 * 8] = this->d[i][j];
    }
  }
};
