"""Gives the programs of several sizes one arena, with each weight once, and one C library."""

import json
from collections.abc import Mapping
from typing import Any

from accc.backends.cuda.host import Size, host_files
from accc.runtime.artifact import PLAN, SHARED
from accc.runtime.formats import Array
from accc.runtime.integers import round_up

ALIGNMENT = 256


def join(
    manifests: Mapping[str, Mapping[str, Any]],
    files: dict[str, str | bytes],
    weights: Mapping[str, Array],
) -> None:
    """A plan's weights follow its activations. Here they follow the most that any program needs."""
    plans = {folder: json.loads(files[f"{folder}/{PLAN}"]) for folder in manifests}
    end = max(
        min((plan["offsets"][n] for n in plan["weights"].values()), default=plan["arena_bytes"])
        for plan in plans.values()
    )
    offsets = {}
    for name, x in weights.items():
        offsets[name] = round_up(end, ALIGNMENT)
        end = offsets[name] + x.nbytes
    sizes = []
    for folder, plan in plans.items():
        manifest, plan["arena_bytes"] = manifests[folder], end
        for handle, number in plan["weights"].items():
            plan["offsets"][number] = offsets[manifest[SHARED][handle]]
        files[f"{folder}/{PLAN}"] = json.dumps(plan)
        inputs, independent = manifest["inputs"], manifest["independent_inputs"]
        sizes.append(Size(plan, inputs, manifest["outputs"], independent, folder))
        for name in [x for x in files if x.startswith(f"{folder}/host/")]:
            del files[name]
    files |= host_files(sizes, [(name, offsets[name], x.nbytes) for name, x in weights.items()])
