"""The C library of a compiled folder: fixed sources, and the tables of its plan."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from accc.dialects import program
from accc.dialects.attributes import bytes_of, format_of, shape_of
from accc.runtime.cuda.launcher import is_small
from accc.runtime.cuda.nvrtc import files_of
from accc.runtime.formats import Array

_FIXED = ("accc_model.h", "accc_model.c", "example.c", "build.sh")


def host_files(
    module: ModuleOp, plan: Mapping[str, Any], stored: Mapping[str, Array]
) -> dict[str, str]:
    here, offsets, function = Path(__file__).parent, plan["offsets"], program.main_function(module)

    def tensors(key: str, values: Sequence[SSAValue], numbers: Sequence[int]) -> list[Any]:
        names = program.from_attribute(function.attributes.get(key)) or [""] * len(values)
        return [
            {
                "name": name,
                "dtype": format_of(x),
                "shape": shape_of(x),
                "bytes": bytes_of(x),
                "offset": offsets[n],
            }
            for name, x, n in zip(names, values, numbers, strict=True)
        ]

    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["braces"] = lambda numbers: "{" + ", ".join(map(str, numbers or [0])) + "}"
    environment.filters["text"] = c_string
    tables = environment.from_string((here / "plan.h.jinja").read_text("utf-8")).render(
        kernels=[x | {"cubin": _cubin(x)} for x in plan["kernels"]],
        launches=[x | {"offsets": [offsets[n] for n in x["tensors"]]} for x in plan["launches"]],
        weights=[(key, offsets[n], stored[key].nbytes) for key, n in plan["weights"].items()],
        most_arguments=max((len(x["tensors"]) for x in plan["launches"]), default=1),
        arena_bytes=plan["arena_bytes"],
        faults=plan["faults"],
        is_small=is_small,
        signature={
            "input": tensors(program.INPUTS, function.args, plan["inputs"]),
            "output": tensors(
                program.OUTPUTS, program.returned(function.body.block), plan["outputs"]
            ),
        },
    )
    files = {name: (here / name).read_text("utf-8") for name in _FIXED}
    files |= {"plan.h": tables, **_build_lists(plan)}
    return {f"host/{name}": text for name, text in files.items()}


def c_string(text: str) -> str:
    """A literal that no text can end, or turn into a trigraph."""
    data = text.encode("utf-8", "replace")
    return (
        '"'
        + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}" for b in data)
        + '"'
    )


def _cubin(kernel: Mapping[str, Any]) -> str:
    return Path(kernel["file"]).stem + (".linked.cubin" if "parts" in kernel else ".cubin")


def _build_lists(plan: Mapping[str, Any]) -> dict[str, str]:
    arch, sources, links = plan["arch"], [], []
    for kernel in plan["kernels"]:
        stems = [Path(file).stem for file in files_of(kernel)]
        flags = f"-gencode=arch={arch.replace('sm', 'compute')},code={arch} -std=c++17"
        if "parts" in kernel:
            flags += f" -rdc=true -maxrregcount={kernel['registers']}"
            links.append(f"-arch {arch} -o {_cubin(kernel)} {'.cubin '.join(stems)}.cubin\n")
        sources += [f"{stem} {flags}\n" for stem in stems]
    return {"kernels.txt": "".join(sources), "links.txt": "".join(links)}
