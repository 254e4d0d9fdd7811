"""The `cuda` dialect: what the stage `kernel` adds to a nest of `looptree`.

None of it changes what the nest computes. It says how the kernel is launched, where its buffers lie
in shared memory, and which warps do what.
"""

from typing import ClassVar

from xdsl import irdl
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Dialect
from xdsl.traits import HasParent, NoTerminator

from accc.dialects import looptree as lt
from accc.dialects.attributes import IntAttr, WordAttr
from accc.dialects.syntax import require

LAYOUTS = ("row_major", "swizzle32", "swizzle64", "swizzle128", "planes", "bands", "boxes")


@irdl.irdl_op_definition
class LaunchOp(lt.NestedOp):
    """The kernel's grid has `blocks` thread blocks, each with `shared` bytes of shared memory.

    With `backwards`, the first blocks take the last tiles.
    """

    name = "cuda.launch"
    backwards = irdl.opt_prop_def(UnitAttr)
    blocks = irdl.prop_def(IntAttr)
    shared = irdl.prop_def(IntAttr)
    traits = irdl.traits_def(HasParent(lt.NestOp))
    SYNTAX: ClassVar[str] = "blocks $blocks | shared $shared | backwards $backwards"

    def verify_in(self, nest: lt.NestOp) -> None:
        require(0 < self.blocks.data < 1 << 31, "a grid has from 1 to 2^31 - 1 blocks")
        require(self.shared.data >= 0, "shared memory cannot be negative")
        require(sum(isinstance(x, LaunchOp) for x in nest.body.ops) == 1, "a nest has one launch")


@irdl.irdl_op_definition
class SharedOp(lt.StorageOp):
    """A buffer in shared memory, from the byte `at` on.

    `layout` is `row_major`, with rows `pitch` elements apart; `swizzle32`, `swizzle64` or
    `swizzle128`, which permute the 16-byte chunks of rows that long; or one of a sparse kernel's:
    `planes`, `bands` or `boxes`. In a pipeline, each stage's buffer is `stride` bytes further on.
    """

    name = "cuda.shared"
    at = irdl.prop_def(IntAttr)
    layout = irdl.prop_def(WordAttr)
    pitch = irdl.opt_prop_def(IntAttr)
    stride = irdl.opt_prop_def(IntAttr)
    SYNTAX: ClassVar[str] = (
        "like $like | over $over | at $at | layout $layout | pitch $pitch | stride $stride"
    )

    def verify_in(self, nest: lt.NestOp) -> None:
        layout = self.layout.data
        require(layout in LAYOUTS, f"a layout is {', '.join(LAYOUTS)}; not {layout}")
        require(self.at.data >= 0 and self.at.data % 16 == 0, "a buffer starts on 16 bytes")
        require(all(x.data > 0 for x in (self.pitch, self.stride) if x), "a distance is positive")
        super().verify_in(nest)


@irdl.irdl_op_definition
class PipelineOp(lt.NestedOp):
    """A multistage pipeline from producer warps to consumer warps, with a channel for each operand.

    `looptree.send` starts an asynchronous copy into the next free stage, and `looptree.receive`
    waits for it. The stages' mbarriers lie in shared memory from the byte `barriers` on.
    With `cp_async`, the producer's lanes copy a tile for fragments, where otherwise TMA does.
    """

    name = "cuda.pipeline"
    stages = irdl.prop_def(IntAttr)
    barriers = irdl.opt_prop_def(IntAttr)
    cp_async = irdl.opt_prop_def(UnitAttr)
    channels = irdl.var_result_def(lt.ChannelType)
    traits = irdl.traits_def(HasParent(lt.NestOp))
    SYNTAX: ClassVar[str] = "stages $stages | barriers $barriers | cp_async $cp_async"

    def verify_in(self, nest: lt.NestOp) -> None:
        require(self.stages.data > 0, "a pipeline has at least one stage")


@irdl.irdl_op_definition
class WarpsOp(lt.NestedOp):
    """A role: a task that the block's warps from `first` up to `end` run.

    With `registers`, each of their threads first gives up or takes registers, to have that many.
    """

    name = "cuda.warps"
    first = irdl.prop_def(IntAttr)
    end = irdl.prop_def(IntAttr)
    registers = irdl.opt_prop_def(IntAttr)
    body = irdl.region_def("single_block")
    traits = irdl.traits_def(NoTerminator(), HasParent(lt.ConcurrentOp))
    SYNTAX: ClassVar[str] = "$first | to $end | registers $registers"

    @property
    def count(self) -> int:
        return self.end.data - self.first.data

    def verify_in(self, nest: lt.NestOp) -> None:
        require(0 <= self.first.data < self.end.data, "a role has at least one warp")
        require(not (self.prev_op or self.next_op), "a role is the whole of its task")
        require(
            self.registers is None or self.registers.data in range(24, 257, 8),
            "a thread's registers are a multiple of 8, from 24 to 256",
        )


@irdl.irdl_op_definition
class PersistentOp(lt.NestedOp):
    """The launch has fewer blocks than the grid loops inside have tiles, so each takes several.

    With `snake`, they start from the last tile, and their order turns round at each lap. That
    evens out tiles whose work grows, as under a causal mask.
    """

    name = "cuda.persistent"
    snake = irdl.opt_prop_def(UnitAttr)
    body = irdl.region_def("single_block")
    traits = irdl.traits_def(NoTerminator(), HasParent(WarpsOp))
    SYNTAX: ClassVar[str] = "snake $snake"


@irdl.irdl_op_definition
class PrefetchOp(lt.NestedOp):
    """Asks L2 for the current ranges of a view."""

    name = "cuda.prefetch"
    source = irdl.operand_def(lt.TileType)
    SYNTAX: ClassVar[str] = "$source"

    def verify_in(self, nest: lt.NestOp) -> None:
        view = self.source.owner
        require(isinstance(view, lt.ViewOp) and not view.lookups, "it prefetches a direct view")


CUDA = Dialect("cuda", [LaunchOp, SharedOp, PipelineOp, WarpsOp, PersistentOp, PrefetchOp], [])
