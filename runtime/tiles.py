"""Array operations on tiles, shared by the ILA's evaluators and the looptree interpreter."""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np

from accc.runtime.formats import Array, numpy_type, working_format


def multiply(a: Array, b: Array, format: str) -> Array:
    """`a @ b`, summed in `format`. Narrow integers go through BLAS, in floats that hold them."""
    working = numpy_type(working_format(format))
    narrow = all(x.dtype.kind in "iu" and x.itemsize <= 2 for x in (a, b))
    if narrow and working.kind in "iu":
        largest = a.shape[-1] * prod(int(np.iinfo(x.dtype).max) + 1 for x in (a, b))
        if largest <= 1 << 53:
            exact = np.float32 if largest <= 1 << 24 else np.float64
            return np.asarray(a.astype(exact) @ b.astype(exact)).astype(np.int64).astype(working)
    return np.asarray(a.astype(working, copy=False) @ b.astype(working, copy=False))


def plan_dot(
    a: Sequence[int], b: Sequence[int], axes: Sequence[int], format: str
) -> Callable[[Array, Array], Array]:
    """Sum the product of two broadcastable tiles over `axes`, as one batched matrix product.

    The tiles have shapes `a` and `b` after a leading batch axis. Summed axes keep size 1.
    """
    full = np.broadcast_shapes(tuple(a), tuple(b))
    a, b = ([full[i] if i in axes else n for i, n in enumerate(shape)] for shape in (a, b))
    kept = [i for i in range(len(full)) if i not in axes]
    shared = [i for i in kept if a[i] == b[i]]
    rows = [i for i in kept if a[i] > b[i]]
    columns = [i for i in kept if a[i] < b[i]]
    working = numpy_type(working_format(format))

    def as_matrices(shape: Sequence[int], *groups: Sequence[int]) -> Callable[[Array], Array]:
        grouped = [i for group in groups for i in group]
        order = [0, *(i + 1 for i in grouped + [i for i in kept if i not in grouped])]
        sizes = [prod(full[i] for i in group) for group in groups]

        def arrange(x: Array) -> Array:
            if x.shape[1:] != tuple(shape):
                x = np.broadcast_to(x, (len(x), *shape))
            held = x.dtype if x.dtype.kind in "iu" else working
            return np.ascontiguousarray(x.transpose(order), held).reshape(len(x), *sizes)

        return arrange

    left, right = as_matrices(a, shared, rows, axes), as_matrices(b, shared, axes, columns)
    order = [*shared, *rows, *columns, *axes]
    sizes = [1 if i in axes else full[i] for i in order]
    back = [0, *(order.index(i) + 1 for i in range(len(full)))]
    # BLAS gains nothing on an outer product, and NumPy's matmul is slow at it.
    outer = all(full[i] == 1 for i in axes)

    def dot(x: Array, y: Array) -> Array:
        x, y = left(x), right(y)
        if outer:
            product = x.astype(working, copy=False) * y.astype(working, copy=False)
        else:
            product = multiply(x, y, format)
        return np.asarray(product.reshape(-1, *sizes).transpose(back), numpy_type(format))

    return dot
