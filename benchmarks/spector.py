"""The designs of the Spector benchmark suite, as looptrees. Each takes a row of knobs.

Spector is by Gautier, Althoff, Meng and Kastner (FPT 2016). These are descriptions of its kernels'
loop structure: a loop without a kind has no directive in the source.
"""

from contextlib import ExitStack, contextmanager

from xdsl.ir import Block, Region

from accc.dialects import looptree as lt
from accc.dialects.attributes import element_type, tensor_type
from accc.dialects.index import Index
from accc.dialects.nn.expression import call, select, trace
from accc.dialects.nn.scalar import to_region


class Design:
    """Builds a nest, op by op."""

    def __init__(self, dims, reductions, shape, format):
        self.block, self.tensors, self.shape, self.format = Block(), Block(), shape, format
        self.nest = lt.NestOp.make(
            [tensor_type(shape, format)],
            [Region(self.block)],
            dims=list(dims.items()),
            reductions=list(reductions.items()),
        )

    def add(self, kind, /, *regions, **fields):
        op = kind.make((), regions, **fields)
        self.block.add_op(op)
        return op

    def tile(self, kind, format, **fields):
        op = kind.make([lt.TileType(element_type(format))], **fields)
        self.block.add_op(op)
        return op.result

    def view(self, shape, access, format, fill=None):
        tensor = self.tensors.insert_arg(tensor_type(shape, format), len(self.tensors.args))
        access = [Index.of(index) for index in access]
        return self.tile(lt.ViewOp, format, source=tensor, shape=shape, access=access, fill=fill)

    def output(self, *access):
        access = [Index.of(index) for index in access]
        return self.tile(lt.OutputOp, self.format, index=0, shape=self.shape, access=access)

    def buffer(self, format, level, **fields):
        return self.tile(lt.BufferOp, format, level=level, **fields)

    def copy(self, source, target):
        self.add(lt.CopyOp, source=source, target=target)

    @contextmanager
    def inside(self, region):
        outer, self.block = self.block, region.block
        yield
        self.block = outer

    @contextmanager
    def loops(self, *loops):
        """Nested loops, each as (dimension, step, kind)."""
        with ExitStack() as scopes:
            for dim, step, kind in loops:
                loop = self.add(lt.ForOp, Region(Block()), dim=dim, step=step, kind=kind)
                scopes.enter_context(self.inside(loop.body))
            yield

    def accumulate(self, accumulator, initial="0.0"):
        regions = Region(Block()), Region(Block())
        return self.add(lt.AccumulateOp, *regions, accumulator=accumulator, initial=initial)


def _unrolled_by(dim, factor):
    return [(dim, factor, "pipelined"), (dim, 1, "unrolled")]


def _groups(dim, extent, step, units):
    """Work-groups of `step`, dealt out to compute units."""
    groups = -(-extent // step)
    return [(dim, -(-groups // units) * step, "unit"), (dim, step, "grid")]


def matmul(knobs, size=1024):
    t, w, u = (int(knobs[key]) for key in ("block", "simd", "unroll_factor"))
    s = int(knobs["sub_dim_x"]) * int(knobs["sub_dim_y"])
    v = int(knobs["manual_simd_x"]) * int(knobs["manual_simd_y"])
    directed = int(knobs["enable_unroll"])
    family = knobs.get("family") or (
        "x" if int(knobs["sub_dim_x"]) * int(knobs["manual_simd_y"]) > 1 else "y"
    )
    order = knobs.get("mac_order") or ("kp" if directed and (family, v) != ("y", 2) else "pk")

    # A work-item (y, x) owns the outputs p of its loop and l of its vector. To load, it takes the
    # element of the reduction tile that its other coordinate names.
    y, x, p, lane = (Index.of(dim) for dim in ("y", "x", "p", "l"))
    if family == "y":
        high, wide, by_row, by_column = t * s, t * v, "p", "l"
        row, column = Index.of("i") * high + p * t + y, Index.of("j") * wide + x * v + lane
    else:
        high, wide, by_row, by_column = t * v, t * s, "l", "p"
        row, column = Index.of("i") * high + y * v + lane, Index.of("j") * wide + p * t + x
    dims = {"i": size // high, "j": size // wide, "y": t, "x": t, "p": s, "l": v}
    d = Design(dims, {"k": size}, [size, size], "float32")
    a, b = (
        d.view([size, size], [row, "k"], "float32"),
        d.view([size, size], ["k", column], "float32"),
    )
    out = d.output(row, column)

    def items(outer, inner):
        return [(outer, 1, "thread"), (inner, w, "thread"), (inner, 1, "simd")]

    owned = _unrolled_by("p", u) if directed else [("p", 1, None)]
    units = int(knobs["compute_units"])
    with d.loops(*_groups("i", dims["i"], 1, units), ("j", 1, "grid")):
        sums = d.buffer("float32", "registers", over=["y", "x", "p", "l"])
        reduction = d.accumulate(sums)
        with d.inside(reduction.body), d.loops(("k", t, None)):
            a_tile = d.buffer("float32", "local", over=["y", by_row, "k"])
            b_tile = d.buffer("float32", "local", over=["k", "x", by_column])
            with d.loops(*items("y", "k"), *(owned if by_row == "p" else [])):
                d.copy(a, a_tile)
            with d.loops(*items("k", "x"), *(owned if by_column == "p" else [])):
                d.copy(b, b_tile)
            d.add(lt.BarrierOp)
            inner = [("k", 1, None), *owned] if order == "kp" else [("p", 1, None)]
            if order == "pk":
                inner += _unrolled_by("k", u)
            with d.loops(*items("y", "x"), *inner):
                d.add(lt.ContractOp, inputs=[a_tile, b_tile], target=sums)
            d.add(lt.BarrierOp)
        with d.inside(reduction.epilogue), d.loops(*items("y", "x"), *owned):
            d.copy(sums, out)
    return d.nest


def fir(knobs, filters=64, samples=4096, taps=32):
    shift, p, inner, outer, items, groups, w, units = (
        int(knobs[key])
        for key in (
            *("coef_shift", "num_parallel", "unroll_inner", "unroll_outer"),
            *("work_items", "work_groups", "simd", "compute_units"),
        )
    )
    # A complex number is the pair c, and a tap the 2 x 2 matrix that multiplies by it.
    results, each = samples + taps - 1, filters // (items * groups)
    d = Design(
        {"f": filters, "t": results, "c": 2}, {"k": taps, "e": 2}, [filters, results, 2], "float32"
    )
    x = d.view([filters, samples, 2], ["f", Index.of("t") - "k", "e"], "float32", "0.0")
    h = d.view([filters, taps, 2, 2], ["f", "k", "c", "e"], "float32")
    out = d.output("f", "t", "c")
    work_items = [
        *_groups("f", filters, each * items, units),
        *(("f", each * w, "thread"), ("f", each, "simd")),
    ]
    with d.loops(*(work_items if items * groups > 1 else []), ("f", 1, "pipelined")):
        weights = d.buffer("float32", "registers", over=["f", "k", "c", "e"])
        with d.loops(("k", shift, "pipelined")):
            d.copy(h, weights)
        with d.loops(("t", p * outer, "pipelined"), ("t", p, "unrolled")):
            window = d.buffer("float32", "registers", like=x, circular=True)
            d.copy(x, window)
            sums = d.buffer("float32", "registers", over=["f", "t", "c"])
            reduction = d.accumulate(sums)
            with d.inside(reduction.body), d.loops(*_unrolled_by("k", inner)):
                d.add(lt.ContractOp, inputs=[window, weights], target=sums)
            with d.inside(reduction.epilogue), d.loops(("t", 1, "unrolled")):
                d.copy(sums, out)
    return d.nest


def _grey(pixel):
    blue, green, red = (call("shr", pixel, bits) & 255 for bits in (0, 8, 16))
    return call("shr", red * 66 + green * 129 + blue * 25 + 128, 8) + 16


def _is_edge(across, down):
    return select(call("abs", across) + call("abs", down) > 32, across * 0 + 1, 0)


_GREY = to_region(trace(_grey, ["int32"]).cast_to("uint8"))
_EDGE = to_region(trace(_is_edge, ["int32", "int32"]))


def sobel(knobs, height=1080, width=1920):
    bx, by, sx, sy, vx, vy, w, units = (
        int(knobs[key])
        for key in (
            *("block_x", "block_y", "sub_block_x", "sub_block_y"),
            *("manual_simd_x", "manual_simd_y", "simd", "compute_units"),
        )
    )
    d = Design({"y": height, "x": width}, {"r": 3, "s": 3}, [height, width], "int32")
    image = d.view(
        [height, width], [Index.of("y") + "r" - 1, Index.of("x") + "s" - 1], "int32", "0"
    )
    masks = [d.view([3, 3], ["r", "s"], "int8") for _ in range(2)]
    out = d.output("y", "x")
    weights = [d.buffer("int8", "registers", over=["r", "s"]) for _ in masks]
    for mask, weight in zip(masks, weights, strict=True):
        d.copy(mask, weight)
    high, wide = sy * vy, sx * vx
    with d.loops(*_groups("y", height, by * high, units), ("x", bx * wide, "grid")):
        tile = d.buffer("int32", "local", like=image)
        d.copy(image, tile)
        d.add(lt.BarrierOp)
        items = ("y", high, "thread"), ("x", wide * w, "thread"), ("x", wide, "simd")
        with d.loops(*items, ("x", vx, None) if sx > 1 else ("y", vy, None)):
            window = d.buffer("int32", "registers", like=image, circular=True)
            d.copy(tile, window)
            grey = d.buffer("uint8", "registers", over=["y", "x", "r", "s"])
            d.add(lt.MapOp, _GREY.clone(), inputs=[window], target=grey)
            slopes = [d.buffer("int32", "registers", over=["y", "x"]) for _ in masks]
            for slope, weight in zip(slopes, weights, strict=True):
                with d.inside(d.accumulate(slope, "0").body):
                    d.add(lt.ContractOp, inputs=[grey, weight], target=slope)
            d.add(lt.MapOp, _EDGE.clone(), inputs=slopes, target=out)
    return d.nest


KERNELS = {"matmul": matmul, "fir": fir, "sobel": sobel}
