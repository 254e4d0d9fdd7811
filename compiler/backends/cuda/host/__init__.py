"""The C library of a compiled folder: fixed sources, and the tables of its plans."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from accc.runtime.artifact import TensorSpec
from accc.runtime.cuda.launcher import is_small
from accc.runtime.cuda.nvrtc import files_of

_FIXED = ("accc_model.h", "accc_model.c", "example.c", "build.sh")


@dataclass(frozen=True)
class Size:
    """A program: its plan, its signature as the manifest has it, and its place in the folder."""

    plan: Mapping[str, Any]
    inputs: Sequence[Mapping[str, Any]]
    outputs: Sequence[Mapping[str, Any]]
    independent: Sequence[str]
    folder: str = ""

    @property
    def batched(self) -> list[int]:
        return [int(x["name"] in self.independent) for x in self.inputs]

    def stem(self, file: str) -> str:
        return "_".join(filter(None, (self.folder, Path(file).stem)))

    def cubin(self, kernel: Mapping[str, Any]) -> str:
        return self.stem(kernel["file"]) + (".linked.cubin" if "parts" in kernel else ".cubin")

    def tensors(self, role: str) -> list[dict[str, Any]]:
        specs = map(TensorSpec.from_json, self.inputs if role == "input" else self.outputs)
        return [
            vars(x) | {"bytes": x.nbytes, "offset": self.plan["offsets"][n]}
            for x, n in zip(specs, self.plan[f"{role}s"], strict=True)
        ]


def host_files(sizes: Sequence[Size], weights: Sequence[tuple[str, int, int]]) -> dict[str, str]:
    """`weights` has each one's name in the file, its offset in the arena, and its bytes."""
    kernels, launches, faults, starts = list[Any](), list[Any](), list[str](), [0]
    for size in sizes:
        plan = size.plan
        for x in plan["launches"]:
            launches.append(
                {
                    "kernel": len(kernels) + x["kernel"],
                    "offsets": [plan["offsets"][n] for n in x["tensors"]],
                    "maps": x["maps"],
                    "fault": len(faults) + x["fault"] if "fault" in x else -1,
                }
            )
        kernels += [x | {"cubin": size.cubin(x)} for x in plan["kernels"]]
        faults += plan["faults"]
        starts.append(len(launches))
    here = Path(__file__).parent
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["braces"] = lambda numbers: "{" + ", ".join(map(str, numbers or [0])) + "}"
    environment.filters["text"] = c_string
    tables = environment.from_string((here / "plan.h.jinja").read_text("utf-8")).render(
        kernels=kernels,
        launches=launches,
        weights=weights,
        most_arguments=max((len(x["offsets"]) for x in launches), default=1),
        arena_bytes=sizes[0].plan["arena_bytes"],
        faults=faults,
        is_small=is_small,
        sizes=sizes,
        starts=starts,
    )
    files = {name: (here / name).read_text("utf-8") for name in _FIXED}
    files |= {"plan.h": tables, **_build_lists(sizes)}
    return {f"host/{name}": text for name, text in files.items()}


def c_string(text: str) -> str:
    """A literal that no text can end, or turn into a trigraph."""
    data = text.encode("utf-8", "replace")
    return (
        '"'
        + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}" for b in data)
        + '"'
    )


def _build_lists(sizes: Sequence[Size]) -> dict[str, str]:
    sources, links = [], []
    for size, kernel in ((x, kernel) for x in sizes for kernel in x.plan["kernels"]):
        arch, stems = size.plan["arch"], {size.stem(file): file for file in files_of(kernel)}
        flags = f"-gencode=arch={arch.replace('sm', 'compute')},code={arch} -std=c++17"
        if "parts" in kernel:
            flags += f" -rdc=true -maxrregcount={kernel['registers']}"
            links.append(f"-arch {arch} -o {size.cubin(kernel)} {'.cubin '.join(stems)}.cubin\n")
        sources += [
            f"{stem} {Path(size.folder, x).as_posix()} {flags}\n" for stem, x in stems.items()
        ]
    return {"kernels.txt": "".join(sources), "links.txt": "".join(links)}
