// What all of accc's kernels share: vector moves, asynchronous copies, and the steps that warps and
// clusters take together. No header of the CUDA toolkit is needed.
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
// `fill` where the vector is not `present`, without a branch that would keep loads apart.
template <int LANES, class T> ACCC_INLINE void load_vector(T* to, const T* from, bool present, T fill) {
  using W = typename Word<LANES * sizeof(T)>::type;
  alignas(16) T lanes[LANES];
  fill_vector<LANES>(lanes, fill);
  W word = *reinterpret_cast<const W*>(lanes);
  if (present) word = *reinterpret_cast<const W*>(from);
  *reinterpret_cast<W*>(to) = word;
}

// From sm_90 on, a kernel starts while the one before it still runs. This waits for that one's
// results, and lets the next kernel start. It always gives true, but the compiler cannot know, so a
// branch on it keeps reads of constant-looking memory from being moved ahead of the wait.
ACCC_INLINE bool await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
  return clock64() != -1;
#else
  return true;
#endif
}

// The value of the lane whose number differs in the bits of `distance`, in a team of TEAM lanes.
template <int TEAM, class T> ACCC_INLINE T exchange(T value, int distance) {
  const uint32 team = 0xffffffffu >> (32 - TEAM) << (threadIdx.x % 32 / TEAM * TEAM);
  uint32 words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof(T));
  for (uint32& word : words) word = __shfl_xor_sync(team, word, distance);
  memcpy(&value, words, sizeof(T));
  return value;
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

// Barriers in shared memory, through which copying warps and computing warps hand stages over.

ACCC_INLINE void init_barrier(uint32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}
// One arrival for the whole warp.
ACCC_INLINE void release(uint32 barrier) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0]; }"
               ::"r"(barrier), "r"(threadIdx.x % 32) : "memory");
}
ACCC_INLINE void await_phase(uint32 barrier, uint32 parity) {
  asm volatile(
      "{ .reg .pred done;\n"
#if __CUDA_ARCH__ >= 900
      "again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
#else
      "again: mbarrier.test_wait.parity.shared.b64 done, [%0], %1;\n"
#endif
      "@!done bra again; }" ::"r"(barrier), "r"(parity) : "memory");
}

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
