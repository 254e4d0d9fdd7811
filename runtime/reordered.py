"""Stores a weight that only reorders another as the order of its rows.

Programs of different sizes pack one weight in different tiles, and a tied embedding is both a table
and a packed matrix. Each is rows of the same bytes, whose 16-byte chunks may be swizzled. Such a
weight is stored under `NAME=SOURCE:ROW_BYTES:FORMAT:SHAPE`, with a number for each of its rows:
8 times the source's row, plus what its chunks' numbers are XORed with; or -1 for zeros.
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


def shortened(weights: Mapping[str, Array]) -> dict[str, Array]:
    """Weights that reorder each other have the same greatest hash of a chunk."""
    stored, sources = {}, dict[int, list[str]]()
    for name, x in weights.items():
        large = x.nbytes >= _LEAST_BYTES and x.nbytes % _CHUNK == 0
        alike = sources.setdefault(int(_hashes(x).max()), []) if large else []
        tries = ((y, size) for y in alike[:2] for size in _ROW_BYTES)
        for source, size in tries:
            if (order := _order(x, weights[source], size)) is not None:
                stored[f"{name}={source}:{size}:{x.dtype.name}:{'x'.join(map(str, x.shape))}"] = (
                    order
                )
                break
        else:
            stored[name] = x
            alike.append(name)
    return stored


def restored(stored: Mapping[str, Array]) -> dict[str, Array]:
    weights = {}
    for key, x in stored.items():
        name, _, recipe = key.partition("=")
        if recipe:
            source, size, format, shape = recipe.split(":")
            words = _rebuilt(stored[source], int(size), x).reshape(-1)
            x = words.view(numpy_type(format)).reshape([int(n) for n in shape.split("x")])
        weights[name] = x
    return weights
