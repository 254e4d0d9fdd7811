"""AccelForge's search on attention, beside network_time.py's. It needs accelforge and `dot`.

The machine is one multiplier, a buffer of 512 KiB and a DRAM. Only DRAM costs energy, one unit for
a bit, so the least energy is the least traffic. The softmax is one elementwise step.
"""

import tempfile
import time
from contextlib import chdir
from pathlib import Path

import accelforge

SPEC = """
arch:
  nodes:
  - !Memory
    {name: DRAM, size: inf, leak_power: 0, area: 0, tensors: {keep: ~Intermediates, may_keep: All},
     actions: [{name: read, energy: 1, throughput: inf, latency: 0},
               {name: write, energy: 1, throughput: inf, latency: 0}]}
  - !Memory
    {name: Buffer, size: 4194304, leak_power: 0, area: 0, tensors: {keep: All},
     actions: [{name: read, energy: 0, throughput: inf, latency: 0},
               {name: write, energy: 0, throughput: inf, latency: 0}]}
  - !Compute
    {name: MAC, leak_power: 0, area: 0,
     actions: [{name: compute, energy: 0, throughput: 1, latency: 0}]}
workload:
  rank_sizes: {H: 12, I: 512, J: 512, D: 32, E: 32}
  bits_per_value: {All: 8}
  einsums:
  - "S[h, i, j] = Q[h, i, d] * K[h, j, d]"
  - "P[h, i, j] = S[h, i, j]"
  - "O[h, i, e] = P[h, i, j] * V[h, j, e]"
"""


def main() -> None:
    accelforge.set_n_parallel_jobs(1)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):  # it draws its mapping there
        Path("attention.yaml").write_text(SPEC)
        spec = accelforge.Spec.from_yaml(Path(folder, "attention.yaml"))
        start = time.process_time()
        found = spec.map_workload_to_arch()
    print(f"{found.energy() / 8:,.0f} bytes in {time.process_time() - start:.1f} CPU s")


if __name__ == "__main__":
    main()
