"""What the kernels share whose warps are a producer and consumers."""

from abc import abstractmethod

from xdsl.ir import Operation

from accc.backends.cuda.kernel import CudaKernel
from accc.dialects import cuda
from accc.dialects import looptree as lt
from accc.dialects.index import Index
from accc.targets.cuda.gpu import WARP, WARP_GROUP
from accc.targets.cuda.shared import TILE_ALIGNMENT


class RoleKernel(CudaKernel):
    """Both roles run the grid's loops. One warp of the producer works."""

    producer: cuda.WarpsOp
    consumer: cuda.WarpsOp

    def assign_roles(self, producer: cuda.WarpsOp, consumer: cuda.WarpsOp) -> None:
        """From here on, thread loops mean the consumer's threads."""
        self.producer, self.consumer = producer, consumer
        self.threads = self.extents["thread"] = consumer.count * WARP

    def consumer_registers(self) -> tuple[int, int]:
        """What a consumer's thread starts with, and what it then has."""
        start = self.gpu.registers(self.result.threads, self.blocks_per_sm or 1)
        roles = self.producer, self.consumer
        given, taken = (x.registers.data if x.registers else start for x in roles)
        producers, changes = self.producer.count * WARP, (given, taken) != (start, start)
        if changes and (
            producers != WARP_GROUP
            or self.threads % WARP_GROUP
            or not (self.gpu.has_wgmma and given <= start <= taken)
            or (taken - start) * self.threads > (start - given) * producers
        ):
            raise self.refuse(
                f"threads start with {start} registers, and consumers can take only those that one "
                "whole warp group of producers gives up"
            )
        return start, taken

    def print(self) -> list[str]:
        self.out.line(f"extern __shared__ __align__({TILE_ALIGNMENT}) float shared[];")
        self.out.line("const int thread = threadIdx.x;")
        self.block(self.nest.body.block)
        return self.out.lines

    def op(self, op: Operation) -> None:
        match op:
            case lt.ConcurrentOp():
                with self.out.block(f"if (warp_number() >= {self.producer.first.data})"):
                    self._role(self.producer)
                with self.out.block("else"):
                    self._role(self.consumer)
            case cuda.PersistentOp():
                self._persist(op)
            case lt.ForOp() if op.kind_name == "grid":
                self._grid_loop(op)
            case _:
                super().op(op)

    @abstractmethod
    def start_role(self, produces: bool) -> None:
        """Print what a role does before its first tile."""

    def _role(self, role: cuda.WarpsOp) -> None:
        out, produces = self.out, role is self.producer
        if role.registers:
            out.line(f"{'give' if produces else 'take'}_registers<{role.registers.data}>();")
        if produces and role.count > 1:
            out.line(f"if (warp_number() > {role.first.data}) return;")
        self.start_role(produces)
        if not self.persistent:
            out.line("const int block = blockIdx.x;")
        self.block(role.body.block)

    def _persist(self, op: cuda.PersistentOp) -> None:
        self.out.line("#pragma unroll 1")
        head = f"for (int block = blockIdx.x; block < {self.blocks}; block += gridDim.x)"
        if op.snake:
            lap = self.result.blocks
            turn = f"block -= {2 * lap} - 1 - 2 * (({self.blocks - 1} - block) % {lap})"
            head = f"for (int block = {self.blocks - 1} - blockIdx.x; block >= 0; {turn})"
        with self.out.block(head):
            self.block(op.body.block)

    def _grid_loop(self, loop: lt.ForOp) -> None:
        """No block skips its tile, since both roles must take the same number of steps."""
        counter = self.counter(loop.dim.data, loop.trips) if loop.trips > 1 else Index()
        if loop.trips > 1:
            self.out.line(f"const int {counter} = {self.spell(self.grid[loop])};")
        with self.iteration(loop, counter, guarded=False):
            self.block(loop.body.block)
