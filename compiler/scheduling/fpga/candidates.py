"""Shoehorn's tilings of a layer, from small buffers to large. Every engine picks among them."""

from functools import lru_cache

import numpy as np

from accc.scheduling import shoehorn
from accc.scheduling.fpga.engine import SUM_BYTES, Candidate

# Bytes on chip, which span what one layer can use of any board.
_CAPACITIES = [int(2**power) for power in np.arange(10, 24, 1.0)]


@lru_cache(maxsize=512)
def candidates(m: int, n: int, k: int, width: int) -> tuple[Candidate, ...]:
    def operand(dim: str, extent: int) -> shoehorn.Operand:
        axes = (shoehorn.Axis(((d, 1),), 0, size - 1) for d, size in ((dim, extent), ("k", k)))
        return shoehorn.Operand(tuple(axes), width)

    inputs = operand("m", m), operand("n", n)
    problem = shoehorn.Problem(
        (("m", m), ("n", n)), (("k", k),), inputs, (), SUM_BYTES, 0, width, spills=False
    )
    solver, found = shoehorn.Shoehorn(problem, _CAPACITIES[-1]), []
    for capacity in _CAPACITIES:
        if (tiling := solver.best(capacity)) is None:
            continue
        around = tiling.nodes[: tiling.nodes.index(shoehorn.Stage(problem.output))]
        sizes = [tiling.steps[d] if d in around else extent for d, extent in (("m", m), ("n", n))]
        kept = [node.operand for node in around if isinstance(node, shoehorn.Stage)]
        n_outer = kept[0] == 1 if kept else "m" not in around[:1]
        if kept:  # the other tile costs no traffic, so the engine chooses it
            sizes[1 - kept[0]] = 1
        found.append(Candidate(sizes[0], sizes[1], n_outer, bool(kept)))
    return tuple(dict.fromkeys(found))
