"""nn-narrow-weights"""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import nn, program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.nn.evaluation import Evaluator, tensor_ops
from accc.dialects.nn.narrow import insert_narrow
from accc.dialects.weights import Weights, content_key, weights_of
from accc.passes.nn.feeds import Feeds
from accc.passes.nn.quantize import gptq
from accc.passes.nn.quantize.products import is_weighted
from accc.runtime.formats import Array
from accc.runtime.host import windows
from accc.runtime.narrow import NarrowWeights, spread

_LOG = logging.getLogger(__name__)

# Stems and depthwise layers have few weights, and lose most by rounding them.
LEAST_CHANNELS = 16
_MOST_SAMPLES = 128
# Of one sample, so many rows of a layer's input count.
_MOST_ROWS = 2048
# The layers whose statistics fit these bytes share a pass over the data. A layer with more inputs
# than this is rounded to the nearest.
_STATISTICS_BYTES, _MOST_INPUTS = 2 << 30, 16384


@dataclass(frozen=True)
class NarrowWeightsPass(ModulePass):
    """Round products' float weights to `bits`, with a scale and a zero point for each `block`.

    With the data file `calibrate`, each rounding error is compensated by the weights that are still
    to be rounded. Tables of embeddings take eight bits. Activations stay floats.
    """

    name = "nn-narrow-weights"
    bits: int = 4
    block: int = 32
    calibrate: str | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not 2 <= self.bits <= 8 or self.block < 0:
            raise PassFailedException("weights take 2 to 8 bits, and a block is not negative")
        weights, ops = weights_of(ctx, op), tensor_ops(op)
        wanted = {x: self.bits for x in ops if is_weighted(x) and format_of(x.result) != "float64"}
        found = narrowed(op, weights, wanted, self.block, self.calibrate)
        readers = [(each, 1, found[each]) for each in found]
        tables: dict[SSAValue, NarrowWeights] = {}
        for each in (x for x in ops if isinstance(x, nn.GatherOp) and _is_embedding(x, weights)):
            if (table := weights.constant(each.input)) is not None and each.input not in tables:
                tables[each.input] = _rounded(table, 8, table.shape[1], None)
            readers.append((each, 0, tables[each.input]))
        made: dict[NarrowWeights, SSAValue] = {}
        for reader, position, stored in readers:
            if stored not in made:
                old = reader.operands[position].owner
                assert isinstance(old, nn.WeightOp)
                made[stored] = insert_narrow(stored, format_of(old.result), weights, old)
            reader.operands[position] = made[stored]
        program.erase_unused(program.main_block(op))


def _is_embedding(op: nn.GatherOp, weights: Weights) -> bool:
    table = weights.constant(op.input)
    if table is None or table.ndim != 2 or op.axis.data or table.dtype.kind in "iub":
        return False
    return table.shape[1] >= LEAST_CHANNELS and table.itemsize <= 4 and _is_finite(table)


def _is_finite(w: Array) -> bool:
    return bool(np.isfinite(w).all())


def narrowed(
    module: ModuleOp,
    weights: Weights,
    bits: Mapping[nn.TensorOp, int],
    block: int,
    data: str | os.PathLike[str] | None,
) -> dict[nn.TensorOp, NarrowWeights]:
    """The weights of those products that have enough channels, each in so many `bits`.

    Eight bits, or a `block` of 0, share a scale among all inputs. Products may share weights.
    """
    users: dict[tuple[SSAValue, int, int], list[nn.TensorOp]] = {}
    for op, width in bits.items():
        w = weights.constant(op.operands[1])
        if w is not None and _as_rows(op, w).shape[-1] >= LEAST_CHANNELS and _is_finite(w):
            users.setdefault((op.operands[1], width, _groups(op)), []).append(op)
    compensated = [
        ops for (_, width, _), ops in users.items() if width < 8 and _inputs(ops[0]) <= _MOST_INPUTS
    ]
    found: dict[nn.TensorOp, NarrowWeights] = {}

    def rows_of(op: nn.TensorOp) -> Array:
        w = weights.constant(op.operands[1])
        assert w is not None
        return _as_rows(op, w)

    def rounded(op: nn.TensorOp, hessians: Array | None) -> NarrowWeights:
        rows = rows_of(op)
        return _rounded(
            rows, bits[op], block if block and bits[op] < 8 else rows.shape[-1], hessians
        )

    keys: dict[nn.TensorOp, object] = {}
    if data is not None and compensated:
        program.extend_note(module, program.CALIBRATION, compensated=True)
        keys = {op: (content_key(rows_of(op)), bits[op], _groups(op)) for op, *_ in compensated}
        for batch in _batches([x for x in compensated if keys[x[0]] not in weights.calibrated]):
            for (op, *_), sums in zip(
                batch, _statistics(module, weights, batch, data), strict=True
            ):
                weights.calibrated[keys[op]] = rounded(op, sums if _is_finite(sums) else None)
    for ops in users.values():
        op, shape = ops[0], shape_of(ops[0].operands[1])
        stored = weights.calibrated[keys[op]] if op in keys else rounded(op, None)
        order = (0, len(shape) - 1, *range(1, len(shape) - 1))
        stored = stored.transposed(order if isinstance(op, nn.ConvOp) else (1, 0))
        found.update(dict.fromkeys(ops, stored.reshaped(shape)))
    if kept := len(bits) - len(found):
        _LOG.info(f"{kept} products get no blocks: they have under {LEAST_CHANNELS} input channels")
    return found


def _groups(op: nn.TensorOp) -> int:
    return op.groups.data if isinstance(op, nn.ConvOp) else 1


def _inputs(op: nn.TensorOp) -> int:
    """The terms of one sum."""
    return op.macs // prod(shape_of(op.result))


def _as_rows(op: nn.TensorOp, w: Array) -> Array:
    """[output, *taps, channel]"""
    return np.moveaxis(w, 1, -1) if isinstance(op, nn.ConvOp) else w.reshape(w.shape[-2:]).T


def _rounded(rows: Array, bits: int, block: int, hessians: Array | None) -> NarrowWeights:
    """`hessians` has one for each group of rows."""
    w, block = np.ascontiguousarray(rows, np.float32), min(block, rows.shape[-1])
    importance = np.ones((1, *w.shape[1:]), np.float32)
    if hessians is not None:
        squares = np.einsum("gii->gi", hessians).reshape(-1, *w.shape[1:])
        importance = importance * 0.01 + squares / (squares.mean() or 1)
        importance = (
            importance.repeat(len(w) // len(hessians), 0) if len(hessians) > 1 else importance
        )
    blocks = (*[1] * (w.ndim - 1), block)
    scales, zeros = gptq.block_parameters(w, bits, block, importance)
    parameters = [spread(x.astype(np.float32), blocks, w.shape) for x in (scales, zeros)]
    if hessians is None:
        codes = gptq.nearest_codes(w, bits, *parameters)
    else:
        shape = len(hessians), -1, hessians.shape[-1]
        parts = (np.broadcast_to(x, w.shape).reshape(shape) for x in (w, *parameters))
        codes = np.stack(
            [
                gptq.compensated_codes(x, bits, s, z, h)
                for x, s, z, h in zip(*parts, hessians, strict=True)
            ]
        )
    return NarrowWeights.of(codes.reshape(w.shape), bits, blocks, scales, zeros)


def _batches(layers: Sequence[list[nn.TensorOp]]) -> Iterator[list[list[nn.TensorOp]]]:
    batch, room = list[list[nn.TensorOp]](), _STATISTICS_BYTES
    for ops in layers:
        size = 4 * _groups(ops[0]) * _inputs(ops[0]) ** 2
        if batch and size > room:
            yield batch
            batch, room = [], _STATISTICS_BYTES
        batch.append(ops)
        room -= size
    if batch:
        yield batch


def _statistics(
    module: ModuleOp,
    weights: Weights,
    layers: Sequence[Sequence[nn.TensorOp]],
    data: str | os.PathLike[str],
) -> list[Array]:
    """Each layer's sum of `x x^T` over the rows of its input, for each of its groups."""
    sums = [np.zeros((_groups(x), _inputs(x), _inputs(x)), np.float32) for x, *_ in layers]
    readers: dict[SSAValue, list[tuple[nn.TensorOp, Array]]] = {}
    for ops, total in zip(layers, sums, strict=True):
        for op in ops:
            readers.setdefault(op.operands[0], []).append((op, total))
    evaluator, random = Evaluator(module, weights), np.random.default_rng(0)
    feeds = Feeds(module, weights, data, _MOST_SAMPLES)
    most = _MOST_ROWS * feeds.batch
    for feed in feeds:
        left = len(readers)
        for x, value in evaluator.tensors(list(feed.values())):
            for op, total in readers.get(x, ()):
                with np.errstate(all="ignore"):
                    for rows, each in zip(_input_rows(op, value, most, random), total, strict=True):
                        each += rows.T @ rows
            if not (left := left - (x in readers)):
                break
    return sums


def _input_rows(op: nn.TensorOp, x: Array, most: int, random: np.random.Generator) -> Array:
    """[group, row, term], with terms in the order of `_as_rows`."""
    places = x.shape[:-1]
    if isinstance(op, nn.ConvOp):
        x = np.moveaxis(windows(op.to_host(), x, shape_of(op.filter)[2:], 0), 1, -1)
        places = x.shape[: x.ndim // 2]
    chosen = random.choice(prod(places), min(prod(places), most), replace=False)
    rows = x[np.unravel_index(chosen, places)].astype(np.float32)
    rows = rows.reshape(len(chosen), -1, _groups(op), x.shape[-1] // _groups(op))
    return np.ascontiguousarray(np.moveaxis(rows, 2, 0)).reshape(_groups(op), len(chosen), -1)
