// Products whose weights stay narrow until they are in registers.
//
// The weights are the first operand of the tensor cores, 16 columns to a warp, and the activations
// the second, so that a product of few rows wastes little of an instruction.
#pragma once

#include "tensor_cores.cuh"

// Two 16-bit floats in a register. `ONE` is 1.0, and `DIGITS` the bits after its point.
template <class Half> struct Pair;
#define ACCC_PAIR(HALF, PTX, ONE_BITS, FRACTION)                                         \
  template <> struct Pair<HALF> {                                                        \
    static constexpr uint32 ONE = ONE_BITS, DIGITS = FRACTION;                           \
    static ACCC_INLINE uint32 fma(uint32 a, uint32 b, uint32 c) {                        \
      asm("fma.rn." PTX " %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));                  \
      return a;                                                                          \
    }                                                                                    \
    static ACCC_INLINE uint32 of(float low, float high) {                                \
      uint32 pair;                                                                       \
      asm("cvt.rn." PTX ".f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));          \
      return pair;                                                                       \
    }                                                                                    \
  };
ACCC_PAIR(float16, "f16x2", 0x3c00, 10)
ACCC_PAIR(bfloat16, "bf16x2", 0x3f80, 7)

template <class Mma> constexpr bool CORRECTS = false;
template <> constexpr bool CORRECTS<Mma3xTf32> = true;

// One half of a register in both. An instruction on pairs can read it so at no cost.
ACCC_INLINE uint32 twice(uint32 pair, bool high) {
  if (high) asm("{ .reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {h, h}; }" : "+r"(pair));
  else asm("{ .reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {l, l}; }" : "+r"(pair));
  return pair;
}

ACCC_INLINE float to_float(float x) { return x; }
ACCC_INLINE float to_float(uint8 x) { return x; }

// `word & mask | bits` in one instruction, which the compiler does not find for two constants.
ACCC_INLINE uint32 insert_field(uint32 word, uint32 mask, uint32 bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

// Packed weights, in strips of 16 columns. A strip has its codes in chunks of 64 channels, each
// lane's together, and a scale and perhaps a zero point for each column and BLOCK channels.
// Without zero points of the type `Zero`, all are ZERO. With a TABLE, codes index that.
template <class T, int BITS, int BLOCK, class Zero, bool ZEROS, int ZERO, bool TABLE, int COLUMNS,
          int CHANNELS>
struct NarrowWeights {
  using Element = T;
  static constexpr int STRIPS = (COLUMNS + 15) / 16, CHUNKS = (CHANNELS + 63) / 64;
  static constexpr int BLOCKS = (CHUNKS * 64 + BLOCK - 1) / BLOCK, BLOCK_CHANNELS = BLOCK;
  static constexpr int CHUNK_BYTES = 128 * BITS, TABLE_SIZE = TABLE << BITS;
  static constexpr int SCALE_BYTES = 16 * sizeof(T), ZERO_BYTES = ZEROS * 16 * sizeof(Zero);
  static constexpr int BLOCK_BYTES = SCALE_BYTES + ZERO_BYTES;
  static constexpr int STRIP_BYTES = (CHUNKS * CHUNK_BYTES + BLOCKS * BLOCK_BYTES + 127) / 128 * 128;
  // Whether a code less its zero point is a small integer.
  static constexpr bool INTEGERS = !TABLE && sizeof(Zero) == 1;

  // A lane's share of a chunk: 16 fields in the low halves of its words, and 16 in the high ones.
  alignas(16) uint32 words[BITS];
  const uint8* blocks;
  const float* table;

  ACCC_INLINE void load(const uint8* chunk, const uint8* first_block, const float* values) {
    constexpr int VECTOR = BITS < 4 ? BITS : 4;
#pragma unroll
    for (int i = 0; i < BITS; i += VECTOR)
      copy_vector<VECTOR>(words + i, (const uint32*)chunk + i * 32 + threadIdx.x % 32 * VECTOR);
    blocks = first_block, table = values;
  }

  // Of the lane's `upper` or lower column, at a channel of the chunk.
  template <class Parameter> ACCC_INLINE Parameter at(int offset, int channel, int upper) const {
    struct alignas(2 * sizeof(Parameter)) Both { Parameter column[2]; };
    const Both both = ((const Both*)(blocks + channel / BLOCK * BLOCK_BYTES + offset))[threadIdx.x % 32 / 4];
    return both.column[upper];
  }
  ACCC_INLINE T scale(int channel, int upper) const { return at<T>(0, channel, upper); }
  ACCC_INLINE Zero zero(int channel, int upper) const {
    if constexpr (ZEROS) return at<Zero>(SCALE_BYTES, channel, upper);
    else return Zero(ZERO);
  }

  // A code as the last digits of 2^23, which spares a conversion.
  ACCC_INLINE float unscaled(int field, int high, int channel) const {
    const uint32 word = words[field * BITS / 16] >> (field * BITS % 16 + 16 * high);
    if (TABLE) return table[word & ((1 << BITS) - 1)] - to_float(zero(channel, field % 2));
    const float biased = __uint_as_float(insert_field(word, (1 << BITS) - 1, 0x4b000000));
    if constexpr (INTEGERS) return biased - __uint_as_float(0x4b000000 | uint32(zero(channel, field % 2)));
    else return biased - 8388608.0f - to_float(zero(channel, field % 2));
  }

  // A register of a fragment of 16-bit floats. Its two codes are put into the digits of a power of
  // two whose last place, or for the upper column a higher one, is worth 1.
  ACCC_INLINE uint32 pair(int field) const {
    using P = Pair<T>;
    const int channel = field / 2 * 8, upper = field % 2;
    const uint32 factors = ((const uint32*)(blocks + channel / BLOCK * BLOCK_BYTES))[threadIdx.x % 32 / 4];
    if constexpr (INTEGERS && BITS <= P::DIGITS) {
      const int place = 2 * BITS <= P::DIGITS ? upper * BITS : 0;
      const uint32 power = (P::ONE + ((P::DIGITS - place) << P::DIGITS)) * 0x10001;
      const uint32 word = words[field * BITS / 16] >> (field * BITS % 16 - place);
      const uint32 biased = insert_field(word, ((1 << BITS) - 1) * 0x10001 << place, power);
      const uint32 bias = zero(channel, upper) * (0x10001u << place) + (power | 0x80008000);
      const uint32 centred = P::fma(biased, P::ONE * 0x10001, bias);
      return P::fma(centred, twice(factors, upper), 0x80008000);
    } else {
      const float wide = to_float(T{uint16(factors >> 16 * upper)});
      return P::of(unscaled(field, 0, channel) * wide, unscaled(field, 1, channel) * wide);
    }
  }
};

// A block's tile of ROWS by ACROSS * STRIPS * 16. A step of DEPTH channels is cut into SLICES, and
// each of those has ACROSS warps with STRIPS strips. A warp copies its own weights, and slices meet
// only at the end. `Mma` is an mma.sync step, or with GROUPS a wgmma. If the steps are RAGGED, they
// reach beyond the last chunk.
template <class Weights, class Mma, bool GROUPS, int ROWS, int DEPTH, int ACROSS, int STRIPS,
          int SLICES, bool RAGGED>
struct NarrowProduct {
  using T = typename Weights::Element;
  using Inputs = Operand<ROWS, DEPTH * sizeof(T)>;
  static constexpr int THREADS = 32 * ACROSS * SLICES, COLUMNS = 16 * ACROSS * STRIPS;
  static constexpr int BLOCK = Weights::BLOCK_CHANNELS, PITCH = COLUMNS + 4, OWN = DEPTH / SLICES;
  // A warp's part of a stage has each strip's codes, and then each one's scales and zero points.
  static constexpr int CODE_RUN = OWN / 64 * Weights::CHUNK_BYTES;
  static constexpr int BLOCK_RUN = (OWN + BLOCK - 1) / BLOCK * Weights::BLOCK_BYTES;
  static constexpr int WARP_BYTES = STRIPS * (CODE_RUN + BLOCK_RUN);
  static constexpr int CODE_BYTES = Weights::CHUNKS * Weights::CHUNK_BYTES;

  float d[STRIPS][ROWS / 8][4] = {};
  const uint8* strips;
  const float* table;
  int strip_count;

  static ACCC_INLINE uint32 warp() { return threadIdx.x / 32; }
  static ACCC_INLINE uint32 strip() { return warp() % ACROSS * STRIPS; }
  static ACCC_INLINE uint32 slice() { return SLICES > 1 ? warp() / ACROSS : 0; }

  // `packed` starts with any table, which is copied to `room` in shared memory.
  ACCC_INLINE NarrowProduct(const uint8* packed, int group, int column, float* room) {
    if constexpr (Weights::TABLE_SIZE > 0) {
      for (int i = threadIdx.x; i < Weights::TABLE_SIZE; i += THREADS) room[i] = ((const float*)packed)[i];
      __syncthreads();
    }
    const int first = column / 16 + strip();
    strips = packed + (Weights::TABLE_SIZE * 4 + 127) / 128 * 128 +
             uint64(group * Weights::STRIPS + first) * Weights::STRIP_BYTES;
    table = room, strip_count = Weights::STRIPS % (ACROSS * STRIPS) ? Weights::STRIPS - first : STRIPS;
    asm volatile("" : "+l"(strips), "+r"(strip_count));
  }

  // RUN bytes of each strip, with zeros from `end` on. A strip that is not there reaches only sums
  // that nothing reads.
  template <int RUN> ACCC_INLINE void copy_runs(uint32 to, uint32 from, uint32 end) const {
    constexpr uint32 EACH = RUN / 16, COUNT = STRIPS * EACH;
    const uint32 lane = threadIdx.x % 32;
    const uint8* first = strips + from + (EACH % 32 ? 0 : lane * 16);
    to += lane * 16;
    asm volatile("" : "+l"(first), "+r"(to));  // or each copy would compute them anew
#pragma unroll
    for (uint32 round = 0; round < COUNT; round += 32) {
      const uint32 run = EACH % 32 ? (round + lane) / EACH : round / EACH;
      const uint32 at = (EACH % 32 ? round + lane : round) % EACH * 16;
      if ((round + 32 <= COUNT || round + lane < COUNT) && int(run) < strip_count)
        copy_async(to + round * 16, first + (run * Weights::STRIP_BYTES + at),
                   !RAGGED || from + (round + lane) % EACH * 16 < end);
    }
  }
  ACCC_INLINE void fetch(uint32 stage, uint32 channel) const {
    const uint32 to = stage + warp() * WARP_BYTES, own = channel + slice() * OWN;
    copy_runs<CODE_RUN>(to, own / 64 * Weights::CHUNK_BYTES, CODE_BYTES);
    copy_runs<BLOCK_RUN>(to + STRIPS * CODE_RUN, CODE_BYTES + own / BLOCK * Weights::BLOCK_BYTES,
                         CODE_BYTES + Weights::BLOCKS * Weights::BLOCK_BYTES);
  }

  ACCC_INLINE void publish_copies() {
    if constexpr (GROUPS) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  ACCC_INLINE void sync_slice() {
    if constexpr (ACROSS == 1) __syncwarp();
    else if constexpr (SLICES == 1) __syncthreads();
    else asm volatile("bar.sync %0, %1;" ::"r"(slice() + 1), "n"(ACROSS * 32) : "memory");
  }

  ACCC_INLINE void start(uint32 inputs, const uint8* stage) {
    const uint8* const own = stage + warp() * WARP_BYTES;
    pin();
#pragma unroll
    for (int chunk = 0; chunk < OWN / 64; ++chunk) {
      Weights w[STRIPS];
#pragma unroll
      for (int i = 0; i < STRIPS; ++i)
        w[i].load(own + i * CODE_RUN + chunk * Weights::CHUNK_BYTES,
                  own + STRIPS * CODE_RUN + i * BLOCK_RUN + chunk * 64 / BLOCK * Weights::BLOCK_BYTES, table);
      const uint32 panel = inputs + (slice() * (OWN / 64) + chunk) * (ROWS * 64 * sizeof(T));
      if constexpr (GROUPS) add_in_groups(w, panel);
      else add_in_warps(w, panel);
    }
    if constexpr (GROUPS) asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  ACCC_INLINE void wait() {
    if constexpr (GROUPS) asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin();
  }

  // Keeps the compiler from moving uses of the accumulators across the asynchronous products.
  ACCC_INLINE void pin() {
#pragma unroll
    for (int i = 0; i < GROUPS * STRIPS * ROWS / 2; ++i) asm volatile("" : "+f"((&d[0][0][0])[i])::"memory");
  }

  // A chunk's four instructions follow one fence, so that they run back to back.
  ACCC_INLINE void add_in_groups(const Weights (&w)[STRIPS], uint32 inputs) {
    uint32 a[STRIPS][4][4];
#pragma unroll
    for (int i = 0; i < STRIPS * 16; ++i) {
      a[i / 16][i / 4 % 4][i % 4] = w[i / 16].pair(i % 16);
      asm volatile("" : "+r"(a[i / 16][i / 4 % 4][i % 4])::"memory");
    }
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    const uint64 first = Inputs::descriptor(inputs, 0, 0);
#pragma unroll
    for (int step = 0; step < 4; ++step)
#pragma unroll
      for (int i = 0; i < STRIPS; ++i)
        Mma::step(reinterpret_cast<float (&)[ROWS / 2]>(d[i]), a[i][step], first + step * 2);
  }

  // One ldmatrix gets eight rows' inputs for two instructions.
  ACCC_INLINE void add_in_warps(const Weights (&w)[STRIPS], uint32 inputs) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int part = 0; part < sizeof(T); ++part) {
      uint32 a[STRIPS][2][4], b[4];
#pragma unroll
      for (int i = 0; i < STRIPS * 8; ++i) a[i / 8][i / 4 % 2][i % 4] = widened(w[i / 8], 2 * part + i / 4 % 2, i % 4);
#pragma unroll
      for (int j = 0; j < ROWS / 8; ++j) {
        load_matrices(b, inputs + j * 1024 + Inputs::offset(lane % 8, part * 4 + lane / 8));
        if constexpr (SCALES_SUMS) {
          add_scaled(w, part, j, a, b);
        } else {
#pragma unroll
          for (int i = 0; i < STRIPS * 2; ++i)
            Mma::step(d[i % STRIPS][j], a[i % STRIPS][i / STRIPS], b[i / STRIPS * 2], b[i / STRIPS * 2 + 1]);
        }
      }
    }
  }

  // In float32, integers are exact in TF32. They are multiplied as they are, and their sums scaled.
  static constexpr bool SCALES_SUMS = sizeof(T) == 4 && Weights::INTEGERS && BLOCK >= 16;

  static ACCC_INLINE uint32 widened(const Weights& w, int step, int place) {
    if constexpr (sizeof(T) == 2) {
      return w.pair(4 * step + place);
    } else {
      const float value = w.unscaled(step / 2 * 4 + place, step % 2, step * 8);
      return __float_as_uint(SCALES_SUMS ? value : value * w.scale(step * 8, place % 2));
    }
  }

  // Tensor cores drop an input's last 13 bits, which a second product makes up for.
  ACCC_INLINE void add_scaled(const Weights (&w)[STRIPS], int part, int j, const uint32 (&a)[STRIPS][2][4],
                              const uint32 (&b)[4]) {
    uint32 high[4], low[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float rest = __uint_as_float(b[i]) - __uint_as_float(b[i] & 0xffffe000);
      high[i] = CORRECTS<Mma> ? b[i] : to_tf32(b[i]);
      low[i] = __float_as_uint(rest == rest ? rest : 0.0f);
    }
#pragma unroll
    for (int i = 0; i < STRIPS; ++i) {
      float sum[4] = {};
#pragma unroll
      for (int step = CORRECTS<Mma> ? 0 : 2; step < 4; ++step) {
        const uint32* x = (step < 2 ? low : high) + step % 2 * 2;
        MmaTruncated::step(sum, a[i][step % 2], x[0], x[1]);
      }
#pragma unroll
      for (int k = 0; k < 4; ++k) d[i][j][k] += sum[k] * w[i].scale(part * 16, k / 2);
    }
  }

  // Leaves the first USED rows' sums, times `factor`, in rows of PITCH. The slices' are added in a
  // fixed order.
  template <int USED> ACCC_INLINE void store(float* tile, float factor) {
    const int lane = threadIdx.x % 32;
    float* const own = tile + (slice() * ROWS + lane % 4 * 2) * PITCH + strip() * 16 + lane / 4;
#pragma unroll
    for (int i = 0; i < STRIPS; ++i)
#pragma unroll
      for (int j = 0; j < ROWS / 2; ++j)
        if (j / 4 * 8 + j % 2 < USED)
          own[(j / 4 * 8 + j % 2) * PITCH + i * 16 + j / 2 % 2 * 8] = d[i][j / 4][j % 4] * factor;
    if constexpr (SLICES > 1) {
      __syncthreads();
      for (int at = threadIdx.x * 4; at < USED * PITCH; at += THREADS * 4) {
        float4 sum = *(float4*)(tile + at);
#pragma unroll
        for (int other = 1; other < SLICES; ++other) {
          const float4 part = *(float4*)(tile + other * ROWS * PITCH + at);
          sum.x += part.x, sum.y += part.y, sum.z += part.z, sum.w += part.w;
        }
        *(float4*)(tile + at) = sum;
      }
    }
  }
};
