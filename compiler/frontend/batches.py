"""Decides whether a program may run a multiple of its batch piece by piece.

That is right only if the model, at any batch size, computes each sample on its own and in the same
way. Shape arithmetic is folded on import, so the proof also imports the model at other sizes.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from accc.dialects import program
from accc.dialects.attributes import shape_of
from accc.dialects.nn.samples import BatchDim, MixesSamples, Samples
from accc.dialects.weights import Weights
from accc.runtime.errors import Error

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Batches:
    """`shapes` are the compiled ones, and `symbolic` the inputs whose first size the model leaves
    open. `reads_shapes` says whether its values can depend on a size. `imported` imports it anew.
    """

    shapes: Shapes
    symbolic: Sequence[str]
    reads_shapes: bool
    imported: Callable[[Shapes], tuple[ModuleOp, Weights]]

    @property
    def inputs(self) -> list[str]:
        leading = {name: shape[0] for name, shape in self.shapes.items() if shape}
        names = [name for name in self.symbolic if name in leading] or list(leading)
        return [name for name in names if leading[name] == leading[names[0]]]

    def mark(self, module: ModuleOp, weights: Weights) -> None:
        """Say on the function which inputs hold independent samples, or else why none do."""
        function = program.main_function(module)
        try:
            if self.inputs:
                self._prove(module, weights)
            function.attributes[program.INDEPENDENT] = program.to_attribute(self.inputs)
        except MixesSamples as error:
            function.attributes[program.MIXING] = program.to_attribute(str(error))

    def _prove(self, module: ModuleOp, weights: Weights) -> None:
        batch = self.shapes[self.inputs[0]][0]
        if batch > 1:
            own = samples_of(module, weights, self.inputs)
            if self.symbolic:
                self._compare(own.signature() if self.reads_shapes else [], batch + 1)
        elif self.symbolic:
            signature = self._at(2)
            if self.reads_shapes:
                self._compare(signature, 3)
        else:
            self._prove_fixed(module)

    def _prove_fixed(self, own: ModuleOp) -> None:
        """A model with a built-in batch of 1 can only mean one run for each sample."""
        ours = [shape_of(x) for x in program.returned(program.main_block(own))]
        if any(shape[:1] != (1,) for shape in ours):
            raise MixesSamples("the first axis of an output does not follow them")
        try:
            module, weights = self.imported(self._resized(2))
        except Error:
            return
        if all(shape_of(x)[:1] == (2,) for x in program.returned(program.main_block(module))):
            samples_of(module, weights, self.inputs)

    def _resized(self, batch: int) -> Shapes:
        return {**self.shapes, **{name: (batch, *self.shapes[name][1:]) for name in self.inputs}}

    def _at(self, batch: int) -> list[Hashable]:
        try:
            module, weights = self.imported(self._resized(batch))
        except Error as error:
            raise MixesSamples(f"the model does not compile for a batch of {batch}") from error
        samples = samples_of(module, weights, self.inputs)
        return samples.signature() if self.reads_shapes else []

    def _compare(self, signature: list[Hashable], batch: int) -> None:
        if self._at(batch) != signature:
            raise MixesSamples("what the model computes for one depends on how many there are")


def samples_of(module: ModuleOp, weights: Weights, inputs: Sequence[str]) -> Samples:
    function: FuncOp = program.main_function(module)
    names = program.from_attribute(function.attributes[program.INPUTS])
    arguments = [x for x, name in zip(function.args, names, strict=True) if name in inputs]
    return Samples(function.body.block.ops, weights, dict.fromkeys(arguments, BatchDim(0)))
