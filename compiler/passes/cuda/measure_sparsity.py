"""Chooses between the dense and the sparse kernels of pruned layers by measuring them."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean
from typing import Any, ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from accc.dialects import program
from accc.dialects.looptree.config import CHOICE, CONFIG
from accc.dialects.program import note
from accc.passes.cuda.choose_sparse import Choices, ChooseSparsePass, pruned_layers
from accc.passes.cuda.family import CYCLES_PER_SECOND
from accc.passes.cuda.tile_gpu import HOPELESS, family
from accc.passes.cuda.whole_program import FAMILY, Times, WholeProgram
from accc.passes.looptree.configure import ConfigurePass
from accc.runtime.errors import Error
from accc.targets.cuda.gpu import Gpu
from accc.targets.cuda.notes import SPARSITY
from accc.tuning.history import Store

# When the kinds have been timed alone, and then in place, as shares of the time to tune. The rest
# goes to the kernels that were chosen, and to the other layers. One layer is only timed alone.
_ALONE, _IN_PLACE, _ONLY_ALONE = 0.5, 0.85, 0.75


@dataclass(frozen=True)
class MeasureSparsityPass(ModulePass):
    """Lay the program out once for each kind of kernel, tune that, and keep each layer's fastest.

    Without time to tune, it reads the same measurements from the history, so a later build repeats
    the choice. A kernel that lacks a measurement competes with its estimate, scaled by how far the
    layer's other estimates were off. Among several layers, the whole program's time has the last
    word.
    """

    name = "measure-sparsity"
    TEXTUAL: ClassVar[bool] = False
    estimate: ChooseSparsePass
    layouts: Sequence[ModulePass]
    configure: ConfigurePass
    precision: str

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.configure.budget is None and not _has_sparse_history():
            return
        gpu = Gpu(self.estimate.arch, self.estimate.multiprocessors)
        pruned = pruned_layers(ctx, op, gpu, self.estimate.tf32)
        nests = list(program.main_block(op).ops)
        layers = {number: pruned[nest] for number, nest in enumerate(nests) if nest in pruned}
        budget, several = self.configure.budget, len(layers) > 1
        if budget:
            self._tune(ctx, op, layers, _ALONE if several else _ONLY_ALONE)
        kernels = {kernel for found in layers.values() for kernel in found.cycles}
        found = {kernel: self._times(ctx, op, layers, kernel) for kernel in kernels}
        times = {
            number: _with_estimates(
                x, {k: found[k][number] for k in x.cycles if number in found[k]}
            )
            for number, x in layers.items()
        }
        whole = WholeProgram(ctx, op, times, self.configure, self.precision)
        if budget and several:
            whole.tune((self.estimate, *self.layouts), budget, _IN_PLACE)
        for number, choice in whole.notes().items():
            nests[number].attributes[SPARSITY] = program.to_attribute(choice)

    def _tune(self, ctx: Context, op: ModuleOp, layers: dict[int, Choices], share: float) -> None:
        """Measure, into the history, the kinds that have a chance where there are several."""
        contenders = defaultdict(list)
        for number, found in layers.items():
            best = min(found.cycles.values())
            close = [k for k, time in found.cycles.items() if time < HOPELESS * best]
            for kernel in close if len(close) > 1 else ():
                contenders[kernel].append(number)
        until, total = 0.0, sum(map(len, contenders.values()))
        # BLOCKED goes last, since its slow builds may run over.
        for kernel in sorted(contenders, key=lambda kernel: (kernel == "blocked", kernel)):
            until += share * (len(contenders[kernel]) / total + 1 / len(contenders)) / 2
            self._configured(ctx, op, layers, kernel, contenders[kernel], until)

    def _times(
        self, ctx: Context, op: ModuleOp, layers: dict[int, Choices], kernel: str
    ) -> dict[int, int]:
        """The measured nanoseconds of the layers that can take `kernel`."""
        choices = self._configured(ctx, op, layers, kernel, layers.keys(), None)
        return {n: x["nanoseconds"] for n, x in choices.items() if x.get("origin") == "measured"}

    def _configured(
        self,
        ctx: Context,
        op: ModuleOp,
        layers: dict[int, Choices],
        kernel: str,
        wanted: Collection[int],
        share: float | None,
    ) -> dict[int, Any]:
        """What the `wanted` layers get when all that can take `kernel` do, which fixes layouts."""
        module = op.clone()
        block = program.main_block(module)
        for number, nest in enumerate(block.ops):
            if number in layers and kernel in layers[number].cycles:
                choice = layers[number].note(kernel, "") | {"layer": number}
                nest.attributes[SPARSITY] = program.to_attribute(choice)
        for each in (self.estimate, *self.layouts):
            each.apply(ctx, module)
        numbers = {x: (note(x, SPARSITY) or {}).get("layer") for x in block.ops}
        tried = {nest: n for nest, n in numbers.items() if n is not None and n in wanted}
        for nest in block.ops:
            if nest not in tried:  # so that it gets none of the time
                nest.attributes[CONFIG] = program.to_attribute({})
        budget = self.configure.budget if share else None
        replace(self.configure, budget=budget, share=share or 1).apply(ctx, module)
        return {number: note(nest, CHOICE) or {} for nest, number in tried.items()}


def _with_estimates(choices: Choices, nanoseconds: dict[str, int]) -> Times:
    measured = {
        kernel: max(took, 1) / 1000 + choices.overhead[kernel] / CYCLES_PER_SECOND * 1e6
        for kernel, took in nanoseconds.items()
    }
    # The estimates are an H100's. On a slower GPU they would beat every measurement.
    ratios = [us / choices.cycles[kernel] for kernel, us in measured.items()]
    scale = geometric_mean(ratios or [1e6 / CYCLES_PER_SECOND])
    estimated = {kernel: cycles * scale for kernel, cycles in choices.cycles.items()}
    return Times(choices, estimated | measured, measured.keys())


def _has_sparse_history() -> bool:
    try:
        families = FAMILY, *map(family, ("tiled", "few_rows", "blocked", "hopper"))
        return any(map(Store().records, families))
    except Error:
        return False  # configuring the kernels reports it
