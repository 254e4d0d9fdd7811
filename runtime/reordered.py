"""Stores a weight that only reorders another as the order of its rows.

Programs of different sizes pack one weight in different tiles, and a tied embedding is both a table
and a packed matrix. Each is rows of the same bytes, whose 16-byte chunks may be swizzled. Such a
weight is stored under `NAME=SOURCE:ROW_BYTES:FORMAT:SHAPE`, with a number for each of its rows:
8 times the source's row, plus what its chunks' numbers are XORed with; or -1 for zeros.
With 0 row bytes, it is the source matrix transposed in panels, and the numbers are a panel's width,
its depth, and an element's bytes.
"""

from collections.abc import Mapping

import numpy as np

from accc.runtime.formats import Array, numpy_type

_CHUNK, _ROW_BYTES, _LEAST_BYTES = 16, (128, 64, 32), 1 << 14
_ODD = np.uint64(0x9E3779B97F4A7C15)


def _chunks(x: Array, row_bytes: int) -> Array:
    """[rows, chunks, 2]"""
    return np.ascontiguousarray(x).reshape(-1).view(np.uint64).reshape(-1, row_bytes // _CHUNK, 2)


def _hashes(x: Array) -> Array:
    """Of each chunk. Zeros give 0."""
    words = _chunks(x, _CHUNK)[:, 0]
    mixed = (words[:, 0] * _ODD + words[:, 1]) * _ODD
    return np.asarray((mixed ^ mixed >> np.uint64(29)) * _ODD)


def _rebuilt(source: Array, row_bytes: int, order: Array) -> Array:
    rows = _chunks(source, row_bytes)
    result = rows[order[:, None] >> 3, np.arange(rows.shape[1]) ^ order[:, None] % rows.shape[1]]
    result[order < 0] = 0
    return np.asarray(result)


def _order(x: Array, source: Array, row_bytes: int) -> Array | None:
    if x.nbytes % row_bytes or source.nbytes % row_bytes or source.nbytes // row_bytes >= 1 << 28:
        return None
    own, theirs = (_hashes(y).reshape(-1, row_bytes // _CHUNK) for y in (x, source))
    keys = theirs.sum(1)
    ranked = np.argsort(keys)
    rows = ranked[np.searchsorted(keys, own.sum(1), sorter=ranked) % len(keys)]
    swizzles = theirs[rows].argmax(1) ^ own.argmax(1)
    order = np.where(own.any(1), rows * 8 + swizzles, -1).astype(np.int32)
    return (
        order if np.array_equal(_rebuilt(source, row_bytes, order), _chunks(x, row_bytes)) else None
    )


def _in_panels(table: Array, width: int) -> Array:
    return table.reshape(-1, width, table.shape[1]).swapaxes(1, 2)


def _is_panels_of(x: Array, table: Array) -> bool:
    if table.ndim != 2 or x.ndim < 2 or x is table or len(table) % x.shape[-1]:
        return False
    bits = f"uint{8 * x.itemsize}"
    panels = _in_panels(table.view(bits), x.shape[-1])
    own = x.view(bits).reshape(panels.shape)
    return np.array_equal(own[0, 0], panels[0, 0]) and np.array_equal(own, panels)


def _key(name: str, x: Array, source: str, row_bytes: int) -> str:
    return f"{name}={source}:{row_bytes}:{x.dtype.name}:{'x'.join(map(str, x.shape))}"


def shortened(weights: Mapping[str, Array]) -> dict[str, Array]:
    """Weights that reorder each other have the same size, or the same greatest hash of a chunk."""
    stored, sources = {}, dict[object, list[str]]()
    for name, x in sorted(weights.items(), key=lambda item: item[1].ndim):
        if x.nbytes < _LEAST_BYTES or x.nbytes % _CHUNK:
            stored[name] = x
            continue
        as_large = sources.setdefault((x.dtype, x.size), [])
        alike = sources.setdefault(int(_hashes(x).max()), [])
        if table := next((y for y in as_large if _is_panels_of(x, weights[y])), None):
            sizes = x.shape[-1], weights[table].shape[1], x.itemsize
            stored[_key(name, x, table, 0)] = np.array(sizes, np.int32)
            continue
        for source, size in ((y, size) for y in alike[:2] for size in _ROW_BYTES):
            if (order := _order(x, weights[source], size)) is not None:
                stored[_key(name, x, source, size)] = order
                break
        else:
            stored[name] = x
            alike.append(name)
            as_large.append(name)
    return stored


def restored(stored: Mapping[str, Array]) -> dict[str, Array]:
    weights = {}
    for key, x in stored.items():
        name, _, recipe = key.partition("=")
        if recipe:
            source, size, format, shape = recipe.split(":")
            rows, whole = int(size), stored[source]
            words = (_rebuilt(whole, rows, x) if rows else _in_panels(whole, x[0])).ravel()
            x = words.view(numpy_type(format)).reshape([int(n) for n in shape.split("x")])
        weights[name] = x
    return weights
