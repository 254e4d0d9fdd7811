// Direct sparse convolution: input tiles in shared memory as floats, and TILED's inner loop.
#pragma once

#include "prelude.cuh"

// Starts to copy LANES inputs into a tile. Those that are not `present` become zeros.
template <int LANES> ACCC_INLINE void stage_input(uint32 to, const float* from, bool present) {
  if (LANES == 4) return copy_async(to, from, present);
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(LANES * 4),
               "r"(present ? LANES * 4 : 0));
}
template <int LANES, class T> ACCC_INLINE void stage_input(uint32 to, const T* from, bool present) {
  static_assert(LANES == 1);
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(to), "f"(present ? to_float(*from) : 0.f));
}

// Stops the compiler from keeping an address for each channel, where constant offsets will do.
template <class T> ACCC_INLINE const T* opaque(const T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

// Arrives once this thread's inputs are in the tile.
ACCC_INLINE void arrive_after_inputs(uint32 barrier, const float*) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}
template <class T> ACCC_INLINE void arrive_after_inputs(uint32 barrier, const T*) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// BLOCKED's STEPS steps use the STAGES stages in turn, and each tile starts at the first again.
// A stage has a barrier for being full, and one for being empty.
template <int STEPS, int STAGES> struct Handover {
  uint32 barriers;
  int tile;  // how many this block has done

  ACCC_INLINE uint32 full(int step) const { return barriers + step % STAGES * 16; }
  ACCC_INLINE uint32 empty(int step) const { return full(step) + 8; }
  ACCC_INLINE uint32 parity(int step) const {
    const int uses = (STEPS - step % STAGES + STAGES - 1) / STAGES;
    return (tile * uses + step / STAGES) & 1;
  }
  ACCC_INLINE void await_room(int step) const { await_phase(empty(step), parity(step) ^ 1); }
  ACCC_INLINE void await_data(int step) const { await_phase(full(step), parity(step)); }
  ACCC_INLINE void done(int step) const {
    __syncwarp();
    release(empty(step));
  }
};

// Each miss of straight code in L2 stalls all warps for as long as DRAM takes. So the code is
// fetched first, and marked to outlast the tensors that stream past it.
ACCC_INLINE void prefetch_code(const void* code, int bytes) {
#pragma unroll 1
  for (int i = threadIdx.x * 128; i < bytes; i += blockDim.x * 128)
    asm volatile("prefetch.global.L2::evict_last [%0];" ::"l"(static_cast<const char*>(code) + i));
}
// Keeps copies apart, since a burst of them would hold up the fetching of code.
ACCC_INLINE void pause(int cycles) {
  for (const int start = clock(); int(clock()) - start < cycles;) __nanosleep(100);
}

// The same value, which the assembler now keeps in a register rather than work it out again.
ACCC_INLINE uint32 kept(uint32 value) { return __shfl_sync(0xffffffffu, value, threadIdx.x % 32); }

// Four neighbouring lanes each hold four vectors of 4. Lane i gets every lane's vector number i.
ACCC_INLINE void trade_in_fours(float* values) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = threadIdx.x & distance;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (i / 4 & distance) continue;
      float &low = values[i], &high = values[i + 4 * distance];
      const float received = __shfl_xor_sync(0xffffffffu, upper ? low : high, distance);
      low = upper ? received : low;
      high = upper ? high : received;
    }
  }
}

// Five non-zeros of one filter, and where their inputs lie from a lane's own corner. `ends` is one
// more than the filter's number in its last packet, and otherwise 0.
struct alignas(16) Packet {
  float weights[5];
  uint16 places[5], ends;
};

// A warp adds its packets to `sums`, for ROWS positions: lane i has i, i + 32 and so on.
template <int ROWS, int PITCH>
ACCC_INLINE void add_packets(float* sums, const float* tile, const int (&corners)[ROWS / 32],
                             const Packet* packets, int count) {
  float sum[ROWS / 32] = {};
  uint32 own[ROWS / 32];
#pragma unroll
  for (int j = 0; j < ROWS / 32; ++j) own[j] = kept(shared_address(tile + corners[j]));
  Packet next = packets[0];
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    const Packet packet = next;
    next = packets[i + 1];  // one more than the last is always there
#pragma unroll
    for (int entry = 0; entry < 5; ++entry)
#pragma unroll
      for (int j = 0; j < ROWS / 32; ++j) {
        float x;
        asm volatile("ld.shared.f32 %0, [%1];" : "=f"(x) : "r"(own[j] + packet.places[entry] * 4));
        sum[j] = fmaf(x, packet.weights[entry], sum[j]);
      }
    if (packet.ends) {
#pragma unroll
      for (int j = 0; j < ROWS / 32; ++j) {
        sums[(packet.ends - 1) * PITCH + j * 32 + threadIdx.x % 32] += sum[j];
        sum[j] = 0;
      }
    }
  }
}

// In two loads, where the compiler would take one for each field.
ACCC_INLINE Packet load_packet(const Packet* from) {
  uint32 words[8];
#pragma unroll
  for (int i = 0; i < 8; i += 4)
    asm volatile("ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[i]), "=r"(words[i + 1]), "=r"(words[i + 2]), "=r"(words[i + 3])
                 : "l"(reinterpret_cast<const uint32*>(from) + i));
  Packet packet;
  memcpy(&packet, words, sizeof packet);
  return packet;
}

template <int ROWS> struct alignas(ROWS < 4 ? ROWS * 4 : 16) Inputs { float row[ROWS]; };

// TEAM lanes share the packets of each of a block's COLUMNS filters. The image starts with a list
// of where each step's filters start, and a filter ends where the next one starts.
template <int ROWS, int COLUMNS, int TEAM> struct TeamProduct {
  const Packet* packets;
  const int* starts;
  int at, end;
  Packet next;
  float sum[ROWS] = {};

  ACCC_INLINE TeamProduct(const uint8* image, int first_step)
      : packets(reinterpret_cast<const Packet*>(image)),
        starts(reinterpret_cast<const int*>(image) + first_step * COLUMNS + threadIdx.x / TEAM) {
    open();
  }
  ACCC_INLINE void open() {
    at = starts[0] + threadIdx.x % TEAM, end = starts[1];
    if (at < end) next = load_packet(packets + at);
#pragma unroll 1
    for (int i = starts[0] + TEAM + threadIdx.x % TEAM * 4; i < end; i += TEAM * 4)
      prefetch_line(packets + i);
  }
  ACCC_INLINE void open_next() { starts += COLUMNS, open(); }

  ACCC_INLINE void add(const float* tile) {
#pragma unroll 1
    while (at < end) {
      const Packet packet = next;
      if ((at += TEAM) < end) next = load_packet(packets + at);
#pragma unroll
      for (int entry = 0; entry < 5; ++entry) {
        const Inputs<ROWS> x = reinterpret_cast<const Inputs<ROWS>*>(tile)[packet.places[entry]];
#pragma unroll
        for (int i = 0; i < ROWS; ++i) sum[i] = fmaf(x.row[i], packet.weights[entry], sum[i]);
      }
    }
  }

  ACCC_INLINE void store(float* sums) {
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
#pragma unroll
      for (int distance = TEAM / 2; distance; distance /= 2)
        sum[i] += __shfl_xor_sync(0xffffffffu, sum[i], distance);
      if (threadIdx.x % TEAM == 0) sums[i * COLUMNS + threadIdx.x / TEAM] = sum[i];
    }
  }
};

[[noreturn]] ACCC_INLINE void end_thread() {
  asm volatile("exit;");
  __builtin_unreachable();
}
