"""A folder with a program for each of several sizes. The inputs' shapes choose one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from accc.runtime.artifact import Artifact, TensorSpec
from accc.runtime.errors import Error
from accc.runtime.formats import Array
from accc.runtime.session import Session, shape_text

Shapes = Sequence[tuple[int, ...]]


def shapes_of(specs: Sequence[TensorSpec], inputs: Sequence[Any]) -> Shapes:
    shapes = []
    for spec, x in zip(specs, inputs, strict=True):
        try:
            shapes.append(tuple(x.shape if hasattr(x, "shape") else np.shape(x)))
        except ValueError as error:
            raise Error(f"the input {spec.name!r} is not an array: {error}") from error
    return shapes


def no_such_size(specs: Sequence[TensorSpec], given: Shapes, known: Sequence[Shapes]) -> str:
    """Only the inputs that tell the sizes apart are named."""
    telling = [i for i, shape in enumerate(given) if any(x[i] != shape for x in known)]

    def spelt(shapes: Shapes) -> str:
        return " and ".join(f"{specs[i].name!r} {shape_text(shapes[i])}" for i in telling)

    sizes = "; ".join(dict.fromkeys(map(spelt, known)))
    return f"no program takes {spelt(given)}; there are programs for {sizes}"


def pieces(total: int, sizes: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Each run's start and size: the least that covers the rest, if that is at most twice it."""
    done = 0
    while (left := total - done) > 0:
        covering = min((n for n in sizes if n >= left), default=2 * left + 1)
        size = (
            covering
            if covering <= 2 * left
            else max((n for n in sizes if n <= left), default=covering)
        )
        yield done, size
        done += size


class SizedSession(Session):
    """`get_inputs` and `get_outputs` describe the first program."""

    def __init__(self, artifact: Artifact, programs: Sequence[Session]) -> None:
        super().__init__(artifact)
        self._programs = programs

    @property
    def programs(self) -> Sequence[Session]:
        return self._programs

    def synchronize(self) -> None:
        for program in self._programs:
            program.synchronize()

    def _run_stacks(self, inputs: Sequence[Array], runs: int) -> list[Array]:
        return self._programs[0].run_each(inputs, runs)

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        shapes = shapes_of(self._inputs, inputs)
        known = [[spec.shape for spec in program._inputs] for program in self._programs]
        if shapes in known:
            program = self._programs[known.index(shapes)]
            outputs, self.counters = program._run(inputs), program.counters
            return outputs
        able = {size: x for x in self._programs if (size := _batch_for(x, shapes))}
        if not able:
            mixing = next((x._mixing for x in self._programs if x._mixing), None)
            why = f". Samples run in pieces only if they are independent, and {mixing}"
            problem = no_such_size(self._inputs, shapes, known)
            raise Error(f"{problem}; compile with --dim for another{why if mixing else ''}")
        return self._in_pieces(able, [x if hasattr(x, "shape") else np.asarray(x) for x in inputs])

    def _in_pieces(self, programs: dict[int, Session], inputs: Sequence[Any]) -> list[Any]:
        """Copies of the last sample fill the last piece, which cannot change the other samples.

        Only indexing is used, which tensors on a device have too.
        """
        batched = [spec.name in next(iter(programs.values()))._batched for spec in self._inputs]
        total, counters = len(inputs[batched.index(True)]), Counter[str]()
        outputs: list[Any] = []
        for start, size in pieces(total, list(programs)):
            used = min(size, total - start)
            rows: Any = slice(start, start + size)
            if used < size:
                rows = [min(i, total - 1) for i in range(start, start + size)]
            part = [x[rows] if split else x for x, split in zip(inputs, batched, strict=True)]
            results = programs[size]._run(part)
            counters.update(programs[size].counters)
            outputs = outputs or [x[[0] * (len(x) // size * total)] for x in results]
            for whole, x in zip(outputs, results, strict=True):
                each = len(x) // size
                whole[start * each : (start + used) * each] = x[: used * each]
        self.counters = dict(counters)
        return outputs


def _batch_for(program: Session, shapes: Shapes) -> int | None:
    """The program's batch, if the inputs differ from its own only in the number of samples."""
    batches = set()
    for spec, shape in zip(program._inputs, shapes, strict=True):
        if spec.name in program._batched and shape and shape[0] and shape[1:] == spec.shape[1:]:
            batches.add((spec.shape[0], shape[0]))
        elif shape != spec.shape or spec.name in program._batched:
            return None
    return batches.pop()[0] if len(batches) == 1 else None
