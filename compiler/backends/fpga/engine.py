"""Spells the engine: the code that all layers share, and the arguments of each."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from accc.backends.cfamily import scalars
from accc.backends.fpga.templates import render
from accc.backends.opencl.kernel import stored_type
from accc.runtime.formats import width
from accc.runtime.integers import ceil_div
from accc.runtime.scalar import BodyBuilder
from accc.scheduling.fpga.engine import CHANNEL_DEPTH, SUM_BYTES
from accc.scheduling.fpga.tree import RAM_RECURRENCE
from accc.targets.fpga.engine_nest import EngineLayer
from accc.targets.fpga.hardware import engine_for
from accc.targets.fpga.layer_table import Epilogue, LayerTable, is_lifted


def _ceil_div(a: int, b: int) -> int:
    return ceil_div(a, b)


class Engine:
    def __init__(self, layers: Sequence[EngineLayer]) -> None:
        self._layers, self.design = layers, engine_for(layers)
        self.table = table = LayerTable([x.product for x in layers], self.design.lanes)
        self._fields = [name for name in table.columns if table.fixed(name) is None]
        self._is_float = layers[0].product.accumulator == "float32"
        self.word_bytes = self.design.lanes * (4 if self._is_float else 1)
        self._values = self._template_values()

    @property
    def on_chip_bytes(self) -> int:
        """The size of the portable form's buffers, with room to align its sums."""
        d = self.design
        words = d.rows * d.a_depth + d.columns * d.b_depth
        sums = d.rows * d.columns * d.sums
        return int(_ceil_div(words * self.word_bytes, SUM_BYTES) + sums) * SUM_BYTES

    def source(self, form: str) -> str:
        """`form` is "channels" or "portable"."""
        return "\n".join(render(f"{name}.cl", **self._values) for name in ("engine", form))

    def arguments(self, number: int) -> list[int]:
        """A layer's `Layer`, as unsigned 32-bit integers."""
        layer = self._layers[number]
        extents, tiling = layer.product.extents, layer.tiling
        sizes = extents["m"], extents["n"], extents["k"] // layer.lanes
        tile = [min(pair) for pair in zip((tiling.m, tiling.n, tiling.k), sizes, strict=True)]
        down, across, slices = map(_ceil_div, sizes, tile)
        strips, inner = (across, down) if tiling.n_outer else (down, across)
        share = _ceil_div(tile[0] * _ceil_div(tile[1], layer.columns), slices)
        loops = [int(tiling.n_outer), extents["g"] * down * across * slices, strips, inner * slices]
        own = [self.table.columns[name][number] for name in self._fields]
        return [value % (1 << 32) for value in (*sizes, *tile, *loops, share, *own)]

    def _value(self, name: str) -> str:
        fixed = self.table.fixed(name)
        return f"layer.{name}" if fixed is None else str(fixed)

    def _sum(self, form: str) -> str:
        """The terms are unsigned, so that they may wrap around on the way to the right total."""
        terms = []
        for name in self.table.columns:
            if (match := re.fullmatch(f"{form}_per_(\\w+)", name)) and self.table.fixed(name) != 0:
                weight = self._value(name)
                terms.append(match[1] if weight == "1" else f"{match[1]} * {weight}")
        if self.table.fixed(f"{form}_start") != 0:
            terms.append(self._value(f"{form}_start"))
        return " + ".join(terms).replace("+ -", "- ") or "0"

    def _quotients(self, group: str, dims: str) -> list[str]:
        lines = []
        for name in self.table.columns:
            if match := re.fullmatch(f"{group}_(([{dims}])[0-9]+)_magic", name):
                magic, shift = self._value(name), self._value(f"{group}_{match[1]}_shift")
                magic += "u" if magic.isdigit() else ""
                lines.append(f"const uint {match[1]} = quotient({match[2]}, {magic}, {shift});")
        return lines

    def _reader(self, name: str, dim: str) -> dict[str, Any]:
        columns, lines = self.table.columns, self._quotients(name, f"g{dim}k")
        pads = [f"{name}_pad{i}" for i in range(len(columns)) if f"{name}_pad{i}_last" in columns]
        lines += [f"const uint {pad} = {self._sum(pad)};" for pad in pads]
        lines.append(f"const int at = {self._sum(name)};")
        fill = self._value(f"{name}_fill")
        masked = any(column.startswith(f"{name}_excess") for column in columns)
        return {
            "name": name,
            "dim": dim,
            "lines": [part for line in lines for part in _wrapped(line)],
            "inside": " && ".join(f"{pad} <= {self._value(f'{pad}_last')}" for pad in pads),
            "excess": masked and self._sum(f"{name}_excess"),
            "fill": f"as_float({fill})" if self._is_float and fill != "0" else fill,
        }

    def _epilogue(self, epilogue: Epilogue) -> list[str]:
        """Literals that differ between its layers are read from the layer."""
        body, texts = epilogue.body, {}
        for i, step in enumerate(body.steps):
            texts[i] = self.table.literal(epilogue, i) if is_lifted(step) else step.literal
        varying = [i for i, text in texts.items() if text is None]
        operands = ["sums.column[column]"] + [
            f"held.{port.name}[column]" if port.kind == "column" else f"{port.name}_value"
            for port in epilogue.ports
        ]
        for slot, format in enumerate(body.steps[i].format for i in varying):
            bits = self._value(f"constant{slot}")
            if width(format) == 8:
                bits = f"upsample((int){self._value(f'constant{slot}_high')}, (uint){bits})"
            cast = "as_float" if format == "float32" else f"({scalars.type_name(format)})"
            operands.append(f"{cast}((int){bits})" if format == "float32" else f"({cast}{bits})")
        builder = BodyBuilder([*body.arguments, *(body.steps[i].format for i in varying)])
        values = list(range(len(body.arguments)))
        for i, step in enumerate(body.steps):
            if (text := texts[i]) is None:
                values.append(len(body.arguments) + varying.index(i))
            else:
                moved = tuple(values[x] for x in step.operands)
                values.append(builder.add(replace(step, operands=moved, literal=text)))
        lines, result = scalars.statements(builder.finish(values[-1]), operands)
        return [*lines, f"{epilogue.out.name}_value = {result};"]

    def _template_values(self) -> dict[str, Any]:
        design, ports = self.design, []
        for port in self.table.ports:
            test = "" if self.table.fixed(f"has_{port.name}") else f"layer.has_{port.name}"
            ports.append(
                {
                    "name": port.name,
                    "kind": port.kind,
                    "type": stored_type(port.format),
                    "guard": test and f"if ({test}) ",
                    "present": test and f"{test} && ",
                }
            )

        def addresses(held: bool) -> list[str]:
            names = [port["name"] for port in ports if (port["kind"] == "column") == held]
            lines = self._quotients("store", "g" if held else "gm")
            lines += [f"const uint {name}_at = {self._sum(name)};" for name in names]
            return [part for line in lines for part in _wrapped(line)]

        widths = [(x.tiling.n, x.product.extents["n"]) for x in self._layers]
        whole = all(size % design.columns == 0 for pair in widths for size in pair)
        return {
            "design": design,
            "types": {"operand": "float", "sum": "float"}
            if self._is_float
            else {"operand": "char", "sum": "int"},
            "fields": [x.rstrip(",") for x in textwrap.wrap(", ".join(self._fields), 92)],
            "readers": [self._reader("a", "m"), self._reader("b", "n")],
            "masks": not self._is_float and [self._value(f"{name}_mask") for name in "ab"],
            "ports": ports,
            "held": [port for port in ports if port["kind"] == "column"],
            "held_lines": addresses(True),
            "finish_lines": addresses(False),
            "epilogues": [self._epilogue(each) for each in self.table.epilogues],
            "tile_words": max(_ceil_div(min(pair), design.columns) for pair in widths),
            "count": "COLUMNS" if whole else "tile.columns - n",
            "channel_depth": CHANNEL_DEPTH,
            "interleave": RAM_RECURRENCE,
            "word_bytes": self.word_bytes,
            "row_banks": 1 << (design.rows - 1).bit_length(),
            "column_banks": 1 << (design.columns - 1).bit_length(),
        }


def _wrapped(line: str) -> list[str]:
    """A long sum, broken before a plus."""
    parts = textwrap.wrap(
        line.replace(" * ", "\0*\0").replace("+ ", "+\0"), 96, subsequent_indent="    "
    )
    return [part.replace("\0", " ") for part in parts]
