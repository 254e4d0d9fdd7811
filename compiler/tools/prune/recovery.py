"""Recovery: which layers of a pruned network are distilled, on what, and in which order.

Early convolutions are small and see many positions, so they gain from many quick steps at a high
rate. Late layers would only be shaken by those, and least squares fits them better. So the early
layers train first, the others are refitted to them, and then all train together. A GPU has only the
last stage: there a step on one sample takes nearly as long as one on many.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile

import numpy as np

from accc.runtime.errors import UnavailableError

try:
    import torch
except ImportError as error:
    raise UnavailableError(
        "--recover needs PyTorch; install accc with the extra [recover], or leave the option out"
    ) from error

from accc.runtime.formats import Array
from accc.runtime.integers import ceil_div
from accc.tools.prune.augmentation import Painted, augmented
from accc.tools.prune.channels import ChannelSpace
from accc.tools.prune.distillation import Distillation, Stage
from accc.tools.prune.execution import fixed_batch, largest_tensor
from accc.tools.prune.layers import Layer
from accc.tools.prune.network import Network
from accc.tools.prune.problem import Problem
from accc.tools.prune.samples import room_for_samples
from accc.tools.prune.synthesis import painted

# A step takes as many samples as give its largest tensor this many elements, within two bounds.
_STEP = {"cpu": (1 << 21, 16, 32), "cuda": (1 << 25, 64, 128)}
# They run in several batches if that tensor would have more elements than this.
_BATCH_ELEMENTS = 1 << 26
_RATE, _EARLY_RATE = 0.0015, 0.006
_HINTS, _CLASSIFIER_HINTS = 4, 8
# Early layers come before the first with fewer positions in a sample than this.
_EARLY_POSITIONS = 512
# They take this many steps on single samples for each step of the whole network.
_EARLY_STEPS = 2

# Hears a line on the steps, and whether they are done.
Report = Callable[[str, bool], None]


def _hinted(layers: Sequence[Layer], most: int) -> list[Layer]:
    """A few layers whose results are compared too: residual sums, or else any, up to the last."""
    convolutions = [layer for layer in layers if layer.is_conv]
    found = [layer for layer in layers if layer.shortcut] or convolutions or list(layers)
    return found[:: -ceil_div(len(found), most)]


def whole_stage(problem: Problem, device: str) -> Stage:
    dense, scorer = problem.network, problem.scorer
    (elements, fewest, most), largest = _STEP[device], largest_tensor(dense)
    samples = int(np.clip(elements // largest, fewest, most))
    batch = fixed_batch(dense) or int(np.clip(_BATCH_ELEMENTS // largest, 1, samples))
    hints = _hinted(problem.layers, _CLASSIFIER_HINTS if scorer.classifier else _HINTS)
    return Stage(problem.layers, hints, scorer.names, samples, batch, _RATE)


def early_stage(problem: Problem) -> Stage | None:
    """None unless the network has both early layers and late ones."""
    dense = problem.network

    def positions(layer: Layer) -> int:
        return layer.positions // dense.batch

    # One position is a gate's, as in squeeze and excitation, or the head's. It is not late.
    early = list(takewhile(lambda x: not 1 < positions(x) < _EARLY_POSITIONS, problem.layers))
    wide = [layer for layer in early if positions(layer) > 1]
    if not wide or len(early) == len(problem.layers):
        return None
    hints = _hinted(wide, _HINTS)
    made = {name for node in dense.needed(x.result for x in hints) for name in node.output}
    layers = [layer for layer in early if layer.output in made]
    return Stage(layers, hints, [], 1, fixed_batch(dense) or 1, _EARLY_RATE)


def _counting(report: Report, name: str, steps: int) -> Callable[[int], None]:
    return lambda done: report(f"{name} {done} of {steps}", done == steps)


@contextmanager
def _enough_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UnavailableError(
            "the GPU has too little free memory for --recover; free some, or set "
            "CUDA_VISIBLE_DEVICES to nothing to train on the processor"
        ) from error


class Recovery:
    """It is made before the search, so that a model that it cannot train is refused early."""

    def __init__(self, problem: Problem, seed: int) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self._problem, self._seed, self._device = problem, seed, torch.device(self.device)
        self._stage = whole_stage(problem, self.device)
        self._whole = Distillation(problem, self._stage, seed, self._device)
        self._painted: Painted | None = None

    def paint(self, steps: int, report: Report) -> int:
        """Makes the images that a recovery of so many steps gets, and says how many."""
        problem, stage = self._problem, self._stage

        def tick(done: int, count: int) -> None:
            _counting(report, "image", count)(done)

        hints = list(dict.fromkeys([problem.layers[0], *stage.hints]))
        with _enough_memory():
            self._painted = painted(
                problem, hints, stage.batch, steps * stage.samples, self._seed, self._device, tick
            )
        return len(self._painted.images) if self._painted else 0

    def __call__(self, pruned: Network, counts: Array, steps: int, report: Report) -> Network:
        """`counts` are those that gave `pruned`."""
        with _enough_memory():
            start = self._after_early_steps(pruned, counts, steps * _EARLY_STEPS, report)
            tick = _counting(report, "step", steps)
            trained = self._whole(start, counts, steps, tick, self._painted)
        recovered = replace(start, constants=start.constants | trained)
        if not self._problem.scorer.classifier:
            return recovered
        head = self._problem.layers[-1]  # trained, it leans to the classes that it saw
        old = {name: start.constants[name] for name in (head.weight, head.bias)}
        return self._best([recovered, replace(start, constants=recovered.constants | old)])

    def _best(self, networks: Iterable[Network]) -> Network:
        return max(networks, key=lambda network: self._problem.scorer(network).reward)

    def _after_early_steps(
        self, pruned: Network, counts: Array, steps: int, report: Report
    ) -> Network:
        """Only where channels were removed: another refit would move the zeros of weights."""
        problem, space, stage = self._problem, self._problem.space, early_stage(self._problem)
        if not stage or self.device != "cpu" or not isinstance(space, ChannelSpace):
            return pruned
        early = Distillation(problem, stage, self._seed, self._device)
        trained = early(pruned, counts, steps, _counting(report, "early step", steps))
        late = [layer for layer in problem.layers if layer.weight not in trained]
        # The dense network's activations need the same room again.
        most = min(steps, room_for_samples(problem.network, late) // 2)
        extra = augmented(problem.samples.others, most, self._seed + 1, self._painted)
        report(f"refit with {len(extra)} new samples", True)
        return self._best([pruned, space.refitted_to(counts, trained, extra)])
