// What accc's kernels share: vector moves, asynchronous copies and tensor-core
// steps. It includes no header, so that it compiles quickly and needs no CUDA toolkit.
#pragma once

#include "scalars.cuh"

template <int BYTES> struct Word;
template <> struct Word<1> { using type = uint8; };
template <> struct Word<2> { using type = uint16; };
template <> struct Word<4> { using type = uint32; };
template <> struct Word<8> { using type = uint2; };
template <> struct Word<16> { using type = uint4; };

template <int LANES, class T> ACCC_INLINE void copy_vector(T* to, const T* from) {
  using W = typename Word<LANES * sizeof(T)>::type;
  *reinterpret_cast<W*>(to) = *reinterpret_cast<const W*>(from);
}
template <int LANES, class T> ACCC_INLINE void fill_vector(T* to, T value) {
  alignas(16) T lanes[LANES];
#pragma unroll
  for (int i = 0; i < LANES; ++i) lanes[i] = value;
  copy_vector<LANES>(to, lanes);
}

// Asynchronous copies of 16 bytes into shared memory. One that is not `present` writes zeros.

ACCC_INLINE uint32 shared_address(const void* p) { return uint32(__cvta_generic_to_shared(p)); }
ACCC_INLINE void copy_async(uint32 to, const void* from, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(present ? 16 : 0));
}
ACCC_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> ACCC_INLINE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// An operand tile in shared memory: panels of at most 128 bytes a row, whose 16-byte chunks are
// swizzled as wgmma expects. That also keeps ldmatrix free of bank conflicts.
template <int ROWS, int ROW_BYTES> struct Operand {
  static constexpr int PANEL = ROW_BYTES < 128 ? ROW_BYTES : 128;
  static ACCC_INLINE uint32 unswizzled(uint32 row, uint32 byte) {
    return byte / PANEL * (ROWS * PANEL) + row * PANEL + byte % PANEL;
  }
  static ACCC_INLINE uint32 offset(uint32 row, uint32 chunk) {
    return unswizzled(row, chunk * 16) ^ (row * PANEL >> 3 & (PANEL - 16));
  }
  static ACCC_INLINE uint64 descriptor(uint32 tile, uint32 row, uint32 byte) {
    constexpr uint64 swizzle = PANEL == 128 ? 1 : PANEL == 64 ? 2 : 3;
    constexpr uint64 fixed = swizzle << 62 | uint64(8 * PANEL >> 4) << 32 | 1 << 16;
    return fixed | ((tile + unswizzled(row, byte)) & 0x3ffff) >> 4;
  }
};

// Accumulators leave through shared memory, in rows of N + 8 floats to spread them over the banks.
// Both kinds of tensor core give a thread two columns of rows `lane / 4` and `lane / 4 + 8`.
template <int N> ACCC_INLINE void store_fragment(float* tile, int row, int column, const float* d) {
  float* at = tile + (row + threadIdx.x % 32 / 4) * (N + 8) + column + threadIdx.x % 4 * 2;
  *reinterpret_cast<float2*>(at) = make_float2(d[0], d[1]);
  *reinterpret_cast<float2*>(at + 8 * (N + 8)) = make_float2(d[2], d[3]);
}

ACCC_INLINE void load_matrices(uint32 (&r)[4], uint32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
}

// One mma.sync step: 16 rows by 8 columns by 32 bytes of the reduction.
#define ACCC_MMA(NAME, SHAPE_AND_TYPES)                                                        \
  struct NAME {                                                                                \
    static ACCC_INLINE void step(float (&d)[4], const uint32 (&a)[4], uint32 b0, uint32 b1) {  \
      asm("mma.sync.aligned." SHAPE_AND_TYPES                                                  \
          " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                   \
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                     \
          : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                     \
    }                                                                                          \
  };
ACCC_MMA(MmaFloat16, "m16n8k16.row.col.f32.f16.f16.f32")
ACCC_MMA(MmaBfloat16, "m16n8k16.row.col.f32.bf16.bf16.f32")
ACCC_MMA(MmaTruncated, "m16n8k8.row.col.f32.tf32.tf32.f32")

ACCC_INLINE uint32 to_tf32(uint32 x) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(x) : "f"(__uint_as_float(x)));
  return x;
}
ACCC_INLINE uint32 tf32_rest(uint32 x) {
  return __float_as_uint(__uint_as_float(x) - __uint_as_float(to_tf32(x)));
}

struct MmaTf32 {
  static ACCC_INLINE void step(float (&d)[4], const uint32 (&a)[4], uint32 b0, uint32 b1) {
    const uint32 high[4] = {to_tf32(a[0]), to_tf32(a[1]), to_tf32(a[2]), to_tf32(a[3])};
    MmaTruncated::step(d, high, to_tf32(b0), to_tf32(b1));
  }
};

// Float32 accuracy from three TF32 products. Tensor cores truncate their sums, so each step starts
// from zero and is added with rounding.
struct Mma3xTf32 {
  static ACCC_INLINE void step(float (&d)[4], const uint32 (&a)[4], uint32 b0, uint32 b1) {
    const uint32 high[4] = {to_tf32(a[0]), to_tf32(a[1]), to_tf32(a[2]), to_tf32(a[3])};
    const uint32 low[4] = {tf32_rest(a[0]), tf32_rest(a[1]), tf32_rest(a[2]), tf32_rest(a[3])};
    float sum[4] = {};
    MmaTruncated::step(sum, low, to_tf32(b0), to_tf32(b1));
    MmaTruncated::step(sum, high, tf32_rest(b0), tf32_rest(b1));
    MmaTruncated::step(sum, high, to_tf32(b0), to_tf32(b1));
#pragma unroll
    for (int i = 0; i < 4; ++i) d[i] += sum[i];
  }
};

// The leaf on mma.sync: an M by N tile, shared by DOWN by ACROSS warps.
template <class Mma, int M, int N, int ROW_BYTES, int DOWN, int ACROSS> struct WarpProduct {
  static constexpr int ROWS = M / DOWN, COLUMNS = N / ACROSS;
  float d[ROWS / 16][COLUMNS / 8][4] = {};

  static ACCC_INLINE int row() { return threadIdx.x / 32 / ACROSS * ROWS; }
  static ACCC_INLINE int column() { return threadIdx.x / 32 % ACROSS * COLUMNS; }
  ACCC_INLINE void publish_copies() {}
  ACCC_INLINE void wait() {}

  ACCC_INLINE void start(uint32 a_tile, uint32 b_tile) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int chunk = 0; chunk < ROW_BYTES / 16; chunk += 2) {
      uint32 a[ROWS / 16][4], b[4];
#pragma unroll
      for (int i = 0; i < ROWS / 16; ++i)
        load_matrices(a[i], a_tile + Operand<M, ROW_BYTES>::offset(row() + i * 16 + lane % 16,
                                                                   chunk + lane / 16));
#pragma unroll
      for (int j = 0; j < COLUMNS / 16; ++j) {
        load_matrices(b, b_tile + Operand<N, ROW_BYTES>::offset(
                             column() + j * 16 + lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
#pragma unroll
        for (int i = 0; i < ROWS / 16; ++i) {
          Mma::step(d[i][2 * j], a[i], b[0], b[1]);
          Mma::step(d[i][2 * j + 1], a[i], b[2], b[3]);
        }
      }
    }
  }

  ACCC_INLINE void store(float* tile) {
#pragma unroll
    for (int i = 0; i < ROWS / 16; ++i)
#pragma unroll
      for (int j = 0; j < COLUMNS / 8; ++j)
        store_fragment<N>(tile, row() + i * 16, column() + j * 8, d[i][j]);
  }
};

// The leaf on wgmma: an M by N tile, shared by DOWN by ACROSS groups of four warps. `Wgmma` is one
// instruction of 64 rows, which each kernel spells for its own width.
template <class Wgmma, int M, int N, int ROW_BYTES, int DOWN, int ACROSS> struct GroupProduct {
  static constexpr int ROWS = M / DOWN, COLUMNS = N / ACROSS;
  float d[ROWS / 64][COLUMNS / 2] = {};

  static ACCC_INLINE int row() { return threadIdx.x / 128 / ACROSS * ROWS; }
  static ACCC_INLINE int column() { return threadIdx.x / 128 % ACROSS * COLUMNS; }
  ACCC_INLINE void publish_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

  // Keeps the compiler from moving uses of the accumulators across the asynchronous products.
  ACCC_INLINE void pin() {
#pragma unroll
    for (int i = 0; i < ROWS / 64; ++i)
#pragma unroll
      for (int j = 0; j < COLUMNS / 2; ++j) asm volatile("" : "+f"(d[i][j])::"memory");
  }

  ACCC_INLINE void start(uint32 a_tile, uint32 b_tile) {
    pin();
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int byte = 0; byte < ROW_BYTES; byte += 32)
#pragma unroll
      for (int i = 0; i < ROWS / 64; ++i)
        Wgmma::step(d[i], Operand<M, ROW_BYTES>::descriptor(a_tile, row() + i * 64, byte),
                    Operand<N, ROW_BYTES>::descriptor(b_tile, column(), byte));
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  ACCC_INLINE void wait() {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin();
  }

  ACCC_INLINE void store(float* tile) {
#pragma unroll
    for (int i = 0; i < ROWS / 64; ++i)
#pragma unroll
      for (int j = 0; j < COLUMNS / 8; ++j)
        store_fragment<N>(tile, row() + i * 64 + threadIdx.x / 32 % 4 * 16, column() + j * 8,
                          &d[i][4 * j]);
  }
};

#if __CUDA_ARCH__ >= 900
// A split reduction: the blocks of a cluster each hold a part in their shared memory.

ACCC_INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// The parts are added in a fixed order, so results do not change from run to run.
template <int LANES, int PARTS> ACCC_INLINE void add_parts(float* to, const float* from) {
  alignas(16) float parts[PARTS][LANES];
#pragma unroll
  for (int part = 0; part < PARTS; ++part) {
    const float* remote;
    asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(from), "r"(part));
    copy_vector<LANES>(parts[part], remote);
  }
#pragma unroll
  for (int i = 0; i < LANES; ++i) {
    to[i] = parts[0][i];
#pragma unroll
    for (int part = 1; part < PARTS; ++part) to[i] += parts[part][i];
  }
}
#endif
