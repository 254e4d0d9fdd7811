"""Gives each tensor of a function a device buffer.

Separate buffers, unlike parts of one arena, meet no limit on a single allocation, and no driver's
rules on overlapping sub-buffers.
"""

from xdsl.ir import Block, SSAValue

from accc.backends.storage import storage_of
from accc.dialects import accel, nn
from accc.dialects.attributes import bytes_of


def assign_buffers(block: Block) -> tuple[dict[SSAValue, int], list[int]]:
    """Each tensor's buffer, and each buffer's bytes. Results that never meet share one."""
    last_use = {storage_of(x): op for op in block.ops for x in accel.tensors_read(op)}
    kept = [*block.args, *(op.result for op in block.ops if isinstance(op, nn.WeightOp))]
    buffer_of: dict[SSAValue, int] = {tensor: i for i, tensor in enumerate(kept)}
    sizes = list(map(bytes_of, kept))
    free: list[int] = []
    for op in block.ops:
        results = [x for x in op.results if storage_of(x) is x and x not in buffer_of]
        for result in results:
            size = bytes_of(result)
            if free:
                buffer = min(free, key=lambda i: (sizes[i] < size, abs(sizes[i] - size)))
                free.remove(buffer)
                sizes[buffer] = max(sizes[buffer], size)
            else:
                buffer = len(sizes)
                sizes.append(size)
            buffer_of[result] = buffer
        for tensor in dict.fromkeys([*map(storage_of, accel.tensors_read(op)), *results]):
            if last_use.get(tensor, op) is op and buffer_of.get(tensor, -1) >= len(kept):
                free.append(buffer_of[tensor])
    return buffer_of, sizes
