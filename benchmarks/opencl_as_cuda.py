"""Runs the float32 kernels of an OpenCL folder through NVRTC and CuPy, changed only in spelling."""

import re
from pathlib import Path

import numpy as np

from accc.runtime.artifact import PLAN, Artifact

PRELUDE = """
#define __kernel extern "C" __global__
#define __global
#define restrict __restrict__
#define get_group_id(axis) blockIdx.x
#define get_local_id(axis) threadIdx.x
#define barrier(fence) __syncthreads()
#define INFINITY __int_as_float(0x7f800000)
#define INLINE __device__ __forceinline__
#define LANES _Pragma("unroll") for (int i = 0; i < N; ++i)
template <int N, int ALIGNMENT = N * 4> struct alignas(ALIGNMENT) Vector {
  float s[N];
  Vector() = default;
  INLINE Vector(float x) { LANES s[i] = x; }
  template <class... T> INLINE Vector(float x, float y, T... rest) : s{x, y, rest...} {}
  template <int OTHER> INLINE explicit Vector(const Vector<N, OTHER>& x) { LANES s[i] = x.s[i]; }
  template <int OTHER> INLINE void operator=(const Vector<N, OTHER>& x) { LANES s[i] = x.s[i]; }
};
INLINE float maximum(float a, float b) { return (a < b) | (b != b) ? b : a; }
#define LANEWISE(NAME, VALUE)                                                          \\
  template <int N, int A, int B> INLINE Vector<N> NAME(Vector<N, A> a, Vector<N, B> b) { \\
    Vector<N> c;                                                                       \\
    LANES c.s[i] = VALUE;                                                              \\
    return c;                                                                          \\
  }
LANEWISE(operator+, a.s[i] + b.s[i])
LANEWISE(operator*, a.s[i] * b.s[i])
LANEWISE(maximum, maximum(a.s[i], b.s[i]))
#define VECTORS(N) \\
  using float32x##N = Vector<N>; \\
  struct loose_float32x##N { Vector<N, 4> lanes; };
VECTORS(2) VECTORS(4)
"""
RESPELLINGS = (
    (
        r"__attribute__\(\(reqd_work_group_size\((\d+), 1, 1\)\)\) void",
        r"void __launch_bounds__(\1)",
    ),
    (r"(?m)^  __local ", "  __shared__ "),
    (r"__local ", ""),
    (r"\((float32x\d+)\)\(", r"\1("),
    (r"\? (\(\(\s*(?:__global )?loose_(float32x\d+)\*\).*?->lanes)", r"? \2(\1)"),
    (r"\.s(\d)\b", r".s[\1]"),
)
REPEATS = 20


def as_cuda(source: str) -> str:
    for pattern, replacement in RESPELLINGS:
        source = re.sub(pattern, replacement, source)
    return PRELUDE + source


def run(folder: Path, inputs: list[np.ndarray]) -> tuple[np.ndarray, float]:
    """The flat output, and the seconds of one run, from a graph of several."""
    import cupy

    artifact = Artifact(folder)
    plan = artifact.json(PLAN)
    buffers = [cupy.zeros(size // 4, np.float32) for size in plan["bytes"]]
    arrays = {plan["weights"][name]: weight for name, weight in artifact.weights().items()}
    for buffer, array in (arrays | dict(zip(plan["inputs"], inputs, strict=True))).items():
        buffers[buffer][: array.size] = cupy.asarray(array.ravel())
    kernels = [
        cupy.RawKernel(as_cuda(artifact.path(x["file"]).read_text()), x["entry"], ("-std=c++17",))
        for x in plan["kernels"]
    ]

    def launch() -> None:
        for each in plan["launches"]:
            entry = plan["kernels"][each["kernel"]]
            arguments = tuple(buffers[i] for i in each["buffers"])
            kernels[each["kernel"]]((entry["blocks"],), (entry["threads"],), arguments)

    launch()
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for _ in range(REPEATS):
            launch()
        graph, times = stream.end_capture(), []
        for _ in range(5):
            start = stream.record()
            graph.launch(stream)
            (end := stream.record()).synchronize()
            times.append(cupy.cuda.get_elapsed_time(start, end) * 1e-3 / REPEATS)
    return buffers[plan["outputs"][0]].get(), min(times)
