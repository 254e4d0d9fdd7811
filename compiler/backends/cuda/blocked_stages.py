"""BLOCKED's producer: the warps that copy its input into shared memory."""

from math import gcd

from accc.backends.cfamily.addressing import condition, unproven
from accc.backends.cuda import tma
from accc.backends.cuda.sparse import SparseKernel
from accc.dialects import cuda
from accc.dialects import looptree as lt
from accc.dialects.index import Index, unflatten
from accc.dialects.weights import Weights
from accc.runtime.integers import ceil_div
from accc.targets.cuda.gpu import WARP, Gpu
from accc.targets.cuda.planes import Boxes
from accc.targets.cuda.shared import TILE_ALIGNMENT
from accc.targets.cuda.sparse import MAX_STAGES, Blocked
from accc.targets.cuda.tensor_maps import TensorMap

# For each non-zero of a step. The step itself takes about twice as long.
_PAUSE_CYCLES = 4
# In short steps, the producer's own instructions take much of that.
_SHORT_PAUSE_CYCLES = 2


class BlockedStages(SparseKernel):
    """The producer warps, and the multistage pipeline that they fill."""

    MAX_PARTS = 1

    def __init__(self, nest: lt.NestOp, gpu: Gpu, weights: Weights) -> None:
        super().__init__(nest, gpu, weights)
        self.adopt(blocked := Blocked(self.form))
        self.blocks_per_sm = self.form.blocks_per_sm
        self.boxes, self.zeros_at = blocked.boxes, blocked.zeros_at
        self.slot, self.layer, self.stage = blocked.slot, blocked.layer, blocked.stage
        self.multicast, self._step_nonzeros = blocked.multicast, blocked.step_nonzeros
        self.result.cluster = 2 if self.multicast else 1
        (producer, consumer), pipeline = self.roles(), self.form.pipeline
        assert pipeline is not None
        barriers = pipeline.barriers.data if pipeline.barriers else None
        if (self.stages, barriers) != (blocked.stages, blocked.layouts().barriers):
            raise self.refuse(
                f"BLOCKED has at most {MAX_STAGES} stages and one for each step, and its barriers "
                "follow them"
            )
        others = (cuda.PrefetchOp, lt.CopyOp, lt.LeafOp)
        if (
            consumer.count * WARP != self.rows
            or not self.persistent
            or producer.registers
            or consumer.registers
            or any(isinstance(x, others) for x in producer.walk())
        ):
            raise self.refuse(
                "BLOCKED is persistent, with a consumer thread for each row and producers that "
                "only send. Its roles keep their registers"
            )

    def declare_stages(self) -> None:
        out, stages = self.out, f"{self.count}, {self.stages}, {self.result.cluster}"
        out.line("const int thread = threadIdx.x;")
        out.line(f"extern __shared__ __align__({TILE_ALIGNMENT}) float tiles[];")
        out.line("const uint32 stages = shared_address(tiles);")
        out.line(f"Handover<{stages}> handover{{stages + {self.stages * self.stage}, 0}};")

    def prepare_stages(self) -> None:
        """Start the barriers, and write the zeros that stand for padding."""
        out, boxes = self.out, self.boxes
        with out.block(f"if (thread < {self.stages})"):
            copiers = 1 if boxes else self.threads - self.rows
            out.line(f"init_barrier(handover.full(thread), {copiers});")
            readers = self.rows // WARP * self.result.cluster
            out.line(f"init_barrier(handover.empty(thread), {readers});")
            if boxes:
                self._declare_map(boxes)
                out.line("publish_barriers();")
                out.line("prefetch_map(input_map);")
        if zeros := self.plane.zeros * self.slot // 4:
            apart = self.stage if boxes else self.layer
            total = self.stages * self.stage // apart * zeros
            with out.block(f"for (int i = thread; i < {total}; i += {self.threads})"):
                start = f"i / {zeros} * {apart // 4} + {self.zeros_at * self.slot // 4}"
                out.line(f"tiles[{start} + i % {zeros}] = 0;")
        out.line("sync_cluster();" if self.multicast else "__syncthreads();")

    def fill_stages(self) -> None:
        """A producer thread's part in all steps of one tile."""
        out, copiers = self.out, self.threads - self.rows
        copier, step = self.counter("copier", copiers), self.counter("step", self.count)
        out.line(f"const int {copier} = thread - {self.rows};")
        if self.boxes:
            out.line(f"if ({copier}) break;")
        out.line("#pragma unroll 1")
        with out.block(f"for (int {step} = 0; {step} < {self.count}; ++{step})"):
            out.line(f"const uint32 stage = stages + {step} % {self.stages} * {self.stage};")
            out.line(f"handover.await_room({step});")
            if self.boxes:
                return self._fetch_boxes(step, self.boxes)
            if self.plane.interleaved > 1:
                self._fetch_interleaved(step, copier, copiers)
            else:
                self.fetch_inputs(step, 0, copier, copiers)
            out.line(f"arrive_after_inputs(handover.full({step}), {self.address(self.input)});")

    def _declare_map(self, boxes: Boxes) -> None:
        """Where a box is wider than a step's channels, TMA fills the rest with zeros."""
        plane, ((slots, stride),) = self.plane, self.plane.runs
        steps = plane.channel.range(self.nest.extents)[1] // self.depth + 1
        found = TensorMap(plane.origin, (self.depth, slots, steps), (stride, self.depth), ())
        box = boxes.pitch // 4, boxes.slots
        argument = tma.argument("input", self.input, found, "float32", 4, box, boxes.swizzle)
        self.result.arguments.insert(0, argument)
        # No later step or tile needs whole lines without a halo, so they leave L2 before the code.
        spent = plane.taps == 1 and boxes.swizzle == 128
        self.declarations.append(tma.copy_function("input", found, spent, self.multicast))

    def _fetch_boxes(self, step: Index, boxes: Boxes) -> None:
        out, point = self.out, {**self.corner(), "k": step * self.depth}
        channel = self.plane.channel.substitute(point, self.extents)
        which = self.spell(channel.divmod(self.depth, self.extents)[0])
        size, full = boxes.slots * boxes.pitch, f"handover.full({step})"
        rate = _SHORT_PAUSE_CYCLES if boxes.swizzle == 64 else _PAUSE_CYCLES
        pause = int(rate * self._step_nonzeros / boxes.count)
        out.line(f"expect_bytes({full}, {boxes.count * size});")
        out.line("#pragma unroll 1")
        with out.block(f"for (int box = 0; box < {boxes.count}; ++box)"):
            start = f"0, first + box * {boxes.slots}, {which}"
            if self.multicast:  # L2 sets the pace, so the two producers take turns without a pause
                out.line(f"if (({step} * {boxes.count} + box + blockIdx.x) % 2) continue;")
            else:
                out.line(f"if (box && (handover.tile || {step})) pause({pause});")
            out.line(f"copy_input(stage + box * {size}, input_map, {full}, {start});")

    def _fetch_interleaved(self, step: Index, thread: Index, threads: int) -> None:
        """Neighbouring threads copy the channels of one position, four each."""
        plane, out = self.plane, self.out
        fours = self.depth // 4
        together = gcd(fours, threads)
        position, own = thread.divmod(together, self.extents)
        across = threads // together
        with self.repeat("part", fours // together) as part:
            four = part * together + own
            point = {**self.corner(), "k": step * self.depth + four * 4}
            exists = unproven([point["k"] - plane.channels], self.extents)
            start = self.spell(plane.channel.substitute(point, self.extents) + plane.origin)
            out.line(f"const float* channels = {self.address(self.input)} + {start};")
            out.line("#pragma unroll 8")
            with self.repeat("round", ceil_div(self.window.length, across), False) as round:
                slot = round * across + position
                with self.guard([slot - self.window.length]):
                    at = self.counter("slot", plane.slots)
                    out.line(f"const int {at} = first + {self.spell(slot)};")
                    digits = unflatten(at, [count for count, _ in plane.runs], self.extents)
                    terms = (x * stride for x, (_, stride) in zip(digits, plane.runs, strict=True))
                    present = f"uint32({at}) < {plane.slots} && {condition(exists, self.extents)}"
                    out.line(f"copy_async(stage + {self.spell((four * self.pitch + slot) * 16)},")
                    out.line(f"           channels + {self.spell(sum(terms, Index()))},")
                    out.line(f"           {present});")
