// Warps with roles: a producer fills a ring of stages in shared memory, and consumers empty it.
#pragma once

#include "prelude.cuh"

ACCC_INLINE int warp_number() { return __shfl_sync(0xffffffffu, threadIdx.x / 32, 0); }
// One lane of the warp, from sm_90 on.
ACCC_INLINE bool elected() {
  uint32 leader;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(leader));
  return leader;
}
template <int THREADS> ACCC_INLINE void sync_consumers() {
  asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory");
}
template <int COUNT> ACCC_INLINE void give_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> ACCC_INLINE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Each stage has two barriers: `full` counts the copiers and TMA's bytes, and `empty` the warps that
// are done with it. The producer warp and the consumer warps each walk the ring with their own copy.
template <int STAGES, int STAGE_BYTES> struct Ring {
  uint32 stages, barriers, slot = 0, lap = 0;

  ACCC_INLINE Ring(uint32 base, uint32 barrier_offset, int warps, int copiers = 1)
      : stages(base), barriers(base + barrier_offset) {
    if (threadIdx.x < 2 * STAGES) {
      init_barrier(barriers + threadIdx.x * 8, threadIdx.x % 2 ? warps : copiers);
#if __CUDA_ARCH__ >= 900
      publish_barriers();
#endif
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
#if __CUDA_ARCH__ >= 900
  ACCC_INLINE void expect(uint32 bytes) const { expect_bytes(full(), bytes); }
#endif
};
