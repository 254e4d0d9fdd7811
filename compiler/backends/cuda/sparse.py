"""What TILED and BLOCKED share: a window of each channel of the input, in shared memory."""

import numpy as np

from accc.backends.cfamily.addressing import condition, unproven
from accc.backends.cuda.product import ProductKernel
from accc.dialects.index import Index, unflatten
from accc.dialects.looptree.operator import access_of
from accc.runtime.integers import ceil_div
from accc.targets.cuda.gpu import WARP
from accc.targets.cuda.planes import Bands
from accc.targets.cuda.sparse import Windowed


class SparseKernel(ProductKernel):
    HEADER = "sparse.cuh"

    def adopt(self, sparse: Windowed) -> None:
        self.follow(sparse.layouts())
        source = access_of(sparse.input).source
        assert source is not None
        self.rows, self.columns, self.count = sparse.rows, sparse.columns, sparse.count
        self.plane, self.values, self.input = sparse.plane, sparse.values, source
        self.window, self.pitch = sparse.window, sparse.pitch
        self.bands: Bands | None = None
        products = np.count_nonzero(self.values) * self.nest.extents["m"]
        self.result.work = {"arithmetic": products / 128, "shared memory": products / WARP}

    def find_window(self) -> None:
        """Declare `first`, the slot at which the block's tile starts."""
        corner = self.plane.corner.substitute(self.corner(), self.extents)
        vector = (corner - self.window.before).divmod(self.plane.lanes, self.extents)[0]
        self.out.line(f"const int first = {self.spell(vector * self.plane.lanes)};")

    def row_corner(self, row: Index) -> tuple[Index, str]:
        """A row of the block, held within the nest, and its corner's slot in the tile."""
        held, last = self.counter("row", self.nest.extents["m"]), self.nest.extents["m"] - 1
        self.out.line(f"const int {held} = min({self.spell(self.spans['m'].start + row)}, {last});")
        corner = self.spell(self.plane.corner.substitute({"m": held}, self.extents))
        return held, self._banded(f"({corner})") if self.bands else f"{corner} - first"

    def _banded(self, slot: str) -> str:
        assert self.bands
        line = f"uint32({slot}) / {self.bands.line} - uint32(first) / {self.bands.line}"
        return f"({line}) * {self.bands.pitch} + uint32({slot}) % {self.bands.line}"

    def fetch_inputs(self, step: Index, offset: int, thread: Index, threads: int) -> None:
        """Some threads start to copy a step's inputs to `stage`, from `offset` on."""
        plane, out = self.plane, self.out
        vectors = self.window.length // plane.lanes
        # Threads that outnumber the tile's vectors take turns at the channels.
        share = max(min(threads // vectors, self.depth), 1) if not plane.skewed_run else 1
        turn, own = thread.divmod(vectors, self.extents) if share > 1 else (Index(), thread)
        rounds = ceil_div(vectors, threads)
        if rounds > 2:
            out.line("#pragma unroll 1")
        with self.repeat("round", rounds, rounds <= 2) as round:
            item = round * threads + own
            with self.guard([item - vectors, turn - share]):
                at = self.counter("vector", plane.slots // plane.lanes)
                out.line(f"const int {at} = first / {plane.lanes} + {self.spell(item)};")
                digits = unflatten(at * plane.lanes, [n for n, _ in plane.runs], self.extents)
                place, bounds = Index.of(plane.origin), list[Index]()
                for digit, (_, stride) in zip(digits, plane.runs, strict=True):
                    place += digit * stride
                for digit, axis in zip(digits, plane.axes if plane.padded else (), strict=False):
                    index = digit * axis.scale + axis.offset
                    bounds += [index * -1 - 1, index - axis.length]
                inside = condition(unproven(bounds, self.extents), self.extents)
                total = self.extents[str(at)]
                out.line(f"const bool present = uint32({at}) < {total} && {inside};")
                first = self.spans["k"].start + step * self.depth
                start = plane.channel.substitute({**self.corner(), "k": first + turn}, self.extents)
                pointer = f"{self.address(self.input)} + ({self.spell(place + start)})"
                out.line(f"const auto* pixel = opaque({pointer});")
                own_place, apart = item * plane.lanes, self.pitch
                if bands := self.bands:
                    own_place, apart = self.counter("place", bands.count * bands.pitch), bands.line
                    out.line(f"const int {own_place} = {self._banded(str(at))};")
                with self.distribute(self.depth, turn, share) as channel:
                    point = {**self.corner(), "k": first + channel}
                    exists = unproven([point["k"] - self.nest.extents["k"]], self.extents)
                    target = (channel * apart + own_place) * 4 + offset
                    source = plane.channel.substitute(point, self.extents) - start
                    if plane.skewed_run:
                        skew = source.divmod(4, self.extents)[1]
                        source -= skew
                        exists += (digits[-1] - skew - plane.skewed_run,)
                    out.line(f"stage_input<{plane.lanes}>(stage + {self.spell(target)},")
                    out.line(f"               pixel + ({self.spell(source)}),")
                    out.line(f"               present && {condition(exists, self.extents)});")
