"""One kernel that copies a run's new state to its place, within the run's own graph."""

from collections.abc import Sequence

from accc.runtime.cuda.nvrtc import compile_plan

_THREADS, _MOST_PARTS, _BYTES_OF_A_PART = 256, 64, 16 << 10
# A row of the table is a `Store`. After a fault, the state stays as it was.
_SOURCE = """
struct Store { unsigned long long source, target, rows, width, length, pitch, step; };

template <typename Word>
__device__ void copy(const Store& s, unsigned long long target, int part) {
  const unsigned long long words = s.width / sizeof(Word), source = s.source + s.length - s.width;
  for (unsigned long long i = part * blockDim.x + threadIdx.x; i < s.rows * words;
       i += PARTS * blockDim.x)
    ((Word*)(target + i / words * s.pitch))[i % words] =
        ((const Word*)(source + i / words * s.length))[i % words];
}

extern "C" __global__ void store(const Store* stores, const int* cached,
                                 const volatile int* faults) {
  int fault = 0;  // the flags are in the host's memory, so a block reads each only once
  for (int i = threadIdx.x; i < FAULTS; i += blockDim.x) fault |= faults[i];
  if (__syncthreads_or(fault)) return;
  const Store s = stores[blockIdx.x / PARTS];
  const unsigned long long target = s.target + (s.step ? s.step * *cached : 0);
  const int part = blockIdx.x % PARTS;
  if ((s.source | target | s.width | s.length | s.pitch) % 16) copy<char>(s, target, part);
  else copy<uint4>(s, target, part);
}
"""


def store_kernel(sizes: Sequence[int], faults: int, arch: str) -> tuple[dict[str, object], bytes]:
    """The plan's entry and the code, for stores of these many bytes."""
    parts = min(max(sizes) // _BYTES_OF_A_PART + 1, _MOST_PARTS)
    entry = {
        "file": "stores.cu",
        "entry": "store",
        "blocks": parts * len(sizes),
        "threads": _THREADS,
        "shared_bytes": 0,
        "overlap": False,
    }
    source = f"#define PARTS {parts}\n#define FAULTS {faults}\n{_SOURCE}"
    (cubin,) = compile_plan({"headers": {}, "kernels": [entry]}, lambda _: source, arch)
    return entry, cubin
