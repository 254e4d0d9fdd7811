"""The attention, embeddings and rotary positions that onnxruntime's optimiser fuses.

Attention is spelt out, as exporters spell it, for `nn-recognise-attention` to find.
"""

from collections.abc import Sequence
from math import prod

import numpy as np

from accc.dialects.nn.builder import NnBuilder, Value, format, shape
from accc.dialects.nn.expression import Scalar, call, select
from accc.frontend.indexing import positions, take_along
from accc.frontend.onnx.ops.entries import Dequantised
from accc.frontend.onnx.ops.lengths import Ragged
from accc.frontend.onnx.ops.movement import split
from accc.frontend.onnx.ops.node import Node, Results, imports
from accc.frontend.onnx.ops.normalisation import rms_normalised
from accc.frontend.onnx.ops.quantisation import float_product
from accc.runtime.errors import Error
from accc.runtime.formats import numpy_type, working_format


def _refuse_inputs(node: Node, *names: tuple[int, str]) -> None:
    for position, name in names:
        if node.has(position):
            raise Error(f"its input {name!r} is not supported; export the model without it")


def _by_head(b: NnBuilder, x: Value, heads: int) -> Value:
    """[batch, tokens, heads * width] as [batch, heads, tokens, width]."""
    batch, tokens, hidden = shape(x)
    return b.transpose(b.reshape(x, (batch, tokens, heads, hidden // heads)), (0, 2, 1, 3))


def _joined(b: NnBuilder, x: Value) -> Value:
    batch, heads, tokens, width = shape(x)
    return b.reshape(b.transpose(x, (0, 2, 1, 3)), (batch, tokens, heads * width))


def _per_query_head(b: NnBuilder, x: Value, heads: int) -> Value:
    batch, groups, *rest = shape(x)
    repeated = b.expand(b.reshape(x, (batch, groups, 1, *rest)), (1, 1, heads // groups, 1, 1))
    return b.reshape(repeated, (batch, heads, *rest))


def _scores(b: NnBuilder, node: Node, q: Value, k: Value) -> Value:
    """In the working format."""
    keys = b.transpose(_per_query_head(b, k, shape(q)[1]), (0, 1, 3, 2))
    scale = node.attribute("scale", 0.0) or shape(q)[3] ** -0.5
    return b.apply("mul", b.matmul(q, keys, working_format(format(q))), scale)


def _weighted(b: NnBuilder, shares: Value, v: Value) -> Value:
    values = _per_query_head(b, v, shape(shares)[1])
    return _joined(b, b.matmul(b.cast(shares, format(v)), values))


def _unpadded(b: NnBuilder, mask: Value, batch: int, rows: int, j: Value) -> Value:
    """Which keys count, from a mask, from lengths, or from ends and then starts."""
    sizes, (columns,) = shape(mask), shape(j)
    if sizes in ((batch,), (2 * batch,)):
        ends, *starts = (b.reshape(x, (batch, 1, 1, 1)) for x in _parts(b, mask, batch))
        return b.compute(lambda j, end, start: (j < end) & (j >= start), j, ends, *starts or [j])
    if sizes not in ((batch, columns), (batch, 1), (batch, rows, columns)):
        raise Error(f"a mask of shape {list(sizes)} is not supported; give one for each key")
    return b.compute(lambda x: x > 0, b.reshape(mask, (batch, 1, prod(sizes[1:-1]), sizes[-1])))


def _parts(b: NnBuilder, x: Value, size: int) -> list[Value]:
    return split(b, x, 0, [size] * (shape(x)[0] // size))


def _multi_head(
    b: NnBuilder, node: Node, qkv: Sequence[Value], past: int | Ragged, mask: int
) -> Value:
    """What `Attention` and `MultiHeadAttention` share. `mask` is the position of that input.

    `past` is the number of earlier keys, or the keys themselves if those are a cache.
    """
    q, k, v = qkv
    scores = _scores(b, node, q, k)
    (batch, _, rows, columns), wide = shape(scores), numpy_type(format(scores))
    padding = np.asarray(node.attribute("mask_filter_value", -10000.0), wide)
    addend: Value = np.zeros((), wide)
    j = past.places(b) if isinstance(past, Ragged) else positions([columns], 0)
    if node.has(mask):
        addend = b.apply("select", _unpadded(b, node[mask], batch, rows, j), addend, padding)
    if node.flag("unidirectional") and rows > 1:
        start = past.count.value if isinstance(past, Ragged) else np.asarray(past, np.int32)
        seen = b.compute(lambda i, j, start: j <= i + start, positions((rows, 1), 0), j, start)
        addend = b.apply("select", seen, addend, float(np.finfo(wide).min))
    if node.has(5):
        addend = b.apply("add", b.cast(node[5], format(scores)), addend)
    if isinstance(past, Ragged):
        addend = b.apply("select", b.reshape(past.valid(b), [columns]), addend, -np.inf)
    return _weighted(b, b.softmax(b.apply("add", scores, addend), 3), v)


@imports("com.microsoft.Attention")
def _attention(b: NnBuilder, node: Node) -> Results:
    _refuse_inputs(node, (6, "past_sequence_length"))
    return _self_attention(b, node, b.matmul(node[0], node[1]))


@imports("com.microsoft.QAttention")
def _quantised_attention(b: NnBuilder, node: Node) -> Results:
    """Only its projection is quantised."""
    x, w = ((node[i], node[3 + i], node.optional(6 + i)) for i in (0, 1))
    projected = float_product(b, x, w)
    node.operands = [node.entry(i) if node.has(i) else None for i in (0, 1, 2, 5, 8)]
    return _self_attention(b, node, projected)


def _self_attention(b: NnBuilder, node: Node, x: Value) -> Results:
    """`x` holds the queries, the keys and the values side by side, without their bias."""
    node.choice("past_present_share_buffer", 0)
    node.choice("do_rotary", 0)
    node.ignore("rotary_embedding_dim")  # it concerns do_rotary alone
    heads, x = node.positive("num_heads"), b.apply("add", x, node[2]) if node.has(2) else x
    widths = node.attribute("qkv_hidden_sizes", []) or [shape(x)[2] // 3] * 3
    q, k, v = (_by_head(b, part, heads) for part in split(b, x, 2, widths))
    if node.has(4):
        k, v = (b.concat([b.gather(node[4], np.asarray(i), 0), (k, v)[i]], 2) for i in (0, 1))
    y = _multi_head(b, node, (q, k, v), shape(k)[2] - shape(q)[2], 3)
    return y, b.concat([b.to_rank(k, 5), b.to_rank(v, 5)], 0) if node.wants(1) else None


@imports("com.microsoft.MultiHeadAttention")
def _multi_head_attention(b: NnBuilder, node: Node) -> Results:
    _refuse_inputs(node, (8, "past_sequence_length"), (9, "cache_indirection"))
    heads, parts = node.positive("num_heads"), list[Value]()
    for x in (node[i] for i in range(3) if node.has(i)):
        if len(sizes := shape(x)) == 5:  # packed as [batch, tokens, heads, parts, width]
            parts += [
                b.reshape(y, (*sizes[:2], sizes[2] * sizes[4]))
                for y in split(b, x, 3, [1] * sizes[3])
            ]
        else:
            parts.append(x)
    if len(parts) != 3:
        raise Error("it needs a query, a key and a value; export the model again")
    if node.has(3):  # keys and values that come by head have their bias already
        widths = [shape(x)[2] if len(shape(x)) == 3 else heads * shape(x)[3] for x in parts]
        biased = zip(parts, split(b, node[3], 0, widths), strict=True)
        parts = [b.apply("add", x, bias) if len(shape(x)) == 3 else x for x, bias in biased]
    q, k, v = (_by_head(b, x, heads) if len(shape(x)) == 3 else x for x in parts)
    pasts = [x for x in node.operands[6:8] if isinstance(x, Ragged)]
    if len(pasts) == 2:
        keys, values = pasts[0].followed_by(b, k), pasts[1].followed_by(b, v)
        for i, each in enumerate(node.operands[:6]):
            if i >= 4 and isinstance(each, Ragged) and np.array_equal(each.lengths, keys.lengths):
                node.operands[i] = each.laid_out(b, True).value
        return _multi_head(b, node, (q, keys.value, values.value), keys, 4), keys, values
    if node.has(6):
        k, v = b.concat([node[6], k], 2), b.concat([node[7], v], 2)
    return _multi_head(b, node, (q, k, v), node.shape(6)[2] if node.has(6) else 0, 4), k, v


def _rotated(b: NnBuilder, x: Value, tables: Sequence[Value], at: Value, pairs: bool) -> Value:
    """`x` is [batch, heads, tokens, width], and `at` [batch, tokens] its rows of the `tables`."""
    *outer, width = shape(x)
    half = shape(tables[0])[1]
    order = (half, 2) if pairs else (2, half)
    axis = 4 if pairs else 3
    turned, rest = split(b, x, 3, [2 * half, width - 2 * half])
    first, second = split(b, b.reshape(turned, (*outer, *order)), axis, [1, 1])
    along = (shape(at)[0], 1, shape(at)[1], *shape(first)[3:])
    cos, sin = (b.reshape(b.gather(table, at, 0), along) for table in tables)
    parts = [
        b.compute(lambda x, y, cos, sin: x * cos - y * sin, first, second, cos, sin),
        b.compute(lambda x, y, cos, sin: y * cos + x * sin, first, second, cos, sin),
    ]
    return b.concat([b.reshape(b.concat(parts, axis), shape(turned)), rest], 3)


def _counted_from(b: NnBuilder, start: Value, count: int) -> Value:
    """[batch, count], from a start for each sample."""
    column = b.cast(b.reshape(start, (prod(shape(start)), 1)), "int32")
    return b.apply("add", column, positions((1, count), 1))


@imports("com.microsoft.RotaryEmbedding")
def _rotary(b: NnBuilder, node: Node) -> Value:
    node.choice("is_packed_batching", 0)
    node.choice("scale", 1.0)
    x, sizes, half = node[0], node.shape(0), node.shape(2)[1]
    turned, heads = node.attribute("rotary_embedding_dim", 0), node.attribute("num_heads", 0)
    if len(sizes) == 3:
        x = _by_head(b, x, heads or sizes[2] // (2 * half))
    tables = [b.along(node[i], 1, range((turned or shape(x)[3]) // 2)) for i in (2, 3)]
    at = node[1] if len(node.shape(1)) == 2 else _counted_from(b, node[1], shape(x)[2])
    y = _rotated(b, x, tables, at, node.flag("interleaved"))
    return _joined(b, y) if len(sizes) == 3 else y


def _grouped_operands(b: NnBuilder, node: Node, start: Value) -> Sequence[Value]:
    """The queries, keys and values of `GroupQueryAttention`, whose tokens count from `start`."""
    _refuse_inputs(node, (12, "k_scale"), (13, "v_scale"), (16, "query_seqlens"))
    for name in ("sliding_window_cache", "qk_output", "kv_cache_bit_width"):
        node.choice(name, 0)
    for name in ("k_quant_type", "v_quant_type"):
        node.choice(name, "NONE")
    counts = [node.positive("num_heads"), *[node.positive("kv_num_heads")] * 2]
    if node.has(1):
        parts = [node[0], node[1], node[2]]
    else:
        parts = split(b, node[0], 2, [node.shape(0)[2] // sum(counts) * n for n in counts])
    q, k, v = (_by_head(b, x, heads) for x, heads in zip(parts, counts, strict=True))
    epsilon = node.attribute("qk_norm_epsilon", 1e-6)
    if node.has(14):
        q = rms_normalised(b, q, node[14], 3, node.attribute("q_norm_epsilon", epsilon))
        k = rms_normalised(b, k, node[15], 3, node.attribute("k_norm_epsilon", epsilon))
    pairs = node.flag("rotary_interleaved")
    if node.flag("do_rotary"):
        at = node[9] if node.has(9) else _counted_from(b, start, shape(q)[2])
        q, k = (_rotated(b, x, [node[7], node[8]], at, pairs) for x in (q, k))
    return q, k, v


def _grouped_result(
    b: NnBuilder, node: Node, qkv: Sequence[Value], start: Value, places: Value
) -> Value:
    """`places` has the position of each key. Those from a sample's length on are not seen."""
    q, k, v = qkv
    scores, (batch, heads, rows, _) = _scores(b, node, q, k), shape(q)
    if cap := node.attribute("softcap", 0.0):
        scores = b.compute(lambda x: call("tanh", x / cap) * cap, scores)
    if node.has(10):
        bias = b.gather(node[10], b.apply("min", places, node.shape(10)[3] - 1), 3)
        scores = b.apply("add", scores, b.cast(bias, format(scores)))
    causal, window = node.flag("causal", True), node.attribute("local_window_size", -1)

    def masked(score: Scalar, i: Scalar, j: Scalar, last: Scalar) -> Scalar:
        seen = (j <= last) & (j <= i) if causal else j <= last
        return select(seen & (i - j < window) if window >= 0 else seen, score, -np.inf)

    i = _counted_from(b, start, rows)
    last = b.reshape(node[5], (batch, 1, 1, 1))
    scores = b.compute(masked, scores, b.reshape(i, (shape(i)[0], 1, rows, 1)), places, last)
    if node.attribute("smooth_softmax", 0) == 1 or node.has(11):
        sink = b.reshape(node[11], (heads, 1, 1)) if node.has(11) else np.zeros((), np.float32)
        sinks = b.expand(b.cast(sink, format(scores)), (batch, heads, rows, 1))
        shares = b.softmax(b.concat([scores, sinks], 3), 3)
        return _weighted(b, b.along(shares, 3, range(shape(k)[2])), v)
    shares = b.compute(lambda x: select(x.equals(x), x, 0), b.softmax(scores, 3))
    return _weighted(b, shares, v)


def _with_cache(b: NnBuilder, node: Node) -> Results:
    """All samples must be as long as the cache, or else its length is looked up out of range."""
    pasts, rows = [x for x in node.operands[3:5] if isinstance(x, Ragged)], node.shape(0)[1]
    count = pasts[0].count
    if isinstance(bias := node.entry(10) if node.has(10) else None, Ragged):
        node.operands[10] = bias.laid_out(b, False).value
    lengths = b.compute(
        lambda last, n: select((last + 1 - rows).equals(n), n, -1), node[5], count.value
    )
    start = b.gather(count.values.astype(np.int32), lengths, 0)
    q, *new = _grouped_operands(b, node, start)
    k, v = (past.followed_by(b, x) for past, x in zip(pasts, new, strict=True))
    places = b.apply("select", b.reshape(k.valid(b), [k.size]), k.places(b), k.size)
    return _grouped_result(b, node, (q, k.value, v.value), start, places), k, v


@imports("com.microsoft.GroupQueryAttention")
def _group_query_attention(b: NnBuilder, node: Node) -> Results:
    """Each sample's new keys follow its past ones, of which a prompt has none."""
    if node.has(3) and isinstance(node.entry(3), Ragged):
        return _with_cache(b, node)
    (batch, rows, _), past = node.shape(0), node.shape(3)[2] if node.has(3) else 0
    total = node[6] if past else np.asarray(rows, np.int32)
    if past and (node.wants(1) or node.wants(2)):
        total = node.constant(6)
    columns = max(past, total.item()) if isinstance(total, np.ndarray) else past + rows
    prompt = isinstance(total, np.ndarray) and total.item() == rows

    def first(last: Scalar, total: Scalar) -> Scalar:
        return select(total.equals(rows), 0, last + 1 - rows)

    start = np.zeros(1, np.int32) if prompt else b.compute(first, node[5], total)
    q, k, v = _grouped_operands(b, node, start)

    def source(j: Scalar, start: Scalar) -> Scalar:
        return select(j < start, j, call("min", j - start, rows) + past)

    def present(old: int, new: Value) -> Value:
        if prompt:
            return b.pad(new, (0, 0, 0, 0, 0, 0, columns - rows, 0), 0)
        table = b.pad(b.concat([node[old], new], 2), (0, 0, 0, 0, 0, 0, 1, 0), 0)
        at = b.compute(source, positions((1, 1, columns, 1), 2), b.reshape(start, (batch, 1, 1, 1)))
        return take_along(b, table, b.expand(at, (*shape(new)[:2], columns, shape(new)[3])), 2)

    k, v = present(3, k), present(4, v)
    return _grouped_result(b, node, (q, k, v), start, positions([columns], 0)), k, v


@imports("com.microsoft.EmbedLayerNormalization")
def _embed_layer_norm(b: NnBuilder, node: Node) -> Results:
    node.ignore("mask_index_type")  # it only tells shape inference whether there is that output
    batch, tokens = node.shape(0)
    at = node[8] if node.has(8) else positions((1, tokens), 1)
    x = b.apply("add", b.gather(node[2], node[0], 0), b.gather(node[3], at, 0))
    x = b.apply("add", x, b.gather(node[4], node[1], 0)) if node.has(1) else x
    y = b.layer_norm(x, [node[5], node[6]], node.attribute("epsilon", 1e-12))
    if not node.has(7):
        return y, np.zeros(batch, np.int32), x
    ones = b.compute(lambda mask: mask.equals(1), node[7], to="int32")
    return y, b.reshape(b.reduce("add", ones, [1]), [batch]), x


@imports("com.microsoft.QEmbedLayerNormalization")
def _quantised_embed_layer_norm(b: NnBuilder, node: Node) -> Results:
    """Its tables and the norm's vectors have a scale six inputs on, and a zero point eleven."""
    for i in filter(node.has, range(2, 7)):
        scale, zero = (b.reshape(node[i + later], ()) for later in (6, 11))
        node.operands[i] = Dequantised(node[i], scale, zero, format(scale), ())
    del node.operands[8:]
    return _embed_layer_norm(b, node)
