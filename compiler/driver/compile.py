"""From a model to a compiled folder."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.exceptions import DiagnosticException, PassFailedException

from accc.backends.backend import TILED_STAGE, Options, Pipeline, pipeline_for
from accc.dialects import program
from accc.dialects.text import diagnostic, new_context, to_text
from accc.dialects.weights import Weights, attach_weights
from accc.driver import sizes
from accc.driver.calibrate_once import calibrate_once
from accc.driver.format_error import guessed_scales, measure
from accc.driver.output import check_destination, publish
from accc.driver.source import DEFAULT_TARGET, Source, UpstreamModule, ir_path, open_source
from accc.driver.tuning import bench, programs
from accc.frontend.binding import Binding
from accc.frontend.onnx.file import Model
from accc.passes.looptree.configure import Budget
from accc.report.build import build_report
from accc.report.page import PAGE, to_html
from accc.runtime import artifact
from accc.runtime.errors import Error, suggestion
from accc.targets import load_target

_MOST_TOKENS = 1 << 20


@dataclass(frozen=True)
class Program:
    """A compiled folder, and the content of its report.json."""

    path: Path
    report: dict[str, Any]


@dataclass(frozen=True)
class Observer:
    """`step` hears of each step as it starts. `after` sees the IR after import and each pass."""

    step: Callable[[str], None] = lambda _: None
    after: Callable[[str, ModuleOp, Weights], None] | None = None


def compile(
    model: Model | UpstreamModule,
    output: str | os.PathLike[str],
    target: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    *,
    outputs: Sequence[str] | None = None,
    emit: str | None = None,
    calibrate: str | os.PathLike[str] | None = None,
    tune: float | None = None,
    dims: Mapping[str, int | Sequence[int]] | None = None,
    fixed: Mapping[str, Any] | None = None,
    state: Mapping[str, str] | None = None,
    cache: int | None = None,
    seed_weights: bool = False,
) -> Program:
    """Compile `model` (a path, a ModelProto or an MLIR module) into the folder `output`.

    `target` is a name or a target file; the default is `npu`, or the one that emitted IR names.
    `settings` change its keys. `shapes` fix inputs, and `outputs` cut the graph at named tensors.
    With `emit`, compilation stops after that stage and the folder holds its IR and weights.
    `calibrate` is a data file that gives quantised formats their scales. `tune` is how many seconds
    to spend measuring kernels on the device.

    `dims` gives symbolic dimensions one size or several, and `fixed` holds inputs constant. `state`
    names, for an input, the output that is its next value. `cache` is the number of tokens that a
    decoder's cache holds. `seed_weights` makes up the weights that an ONNX file lacks.
    """
    options: dict[str, Any] = {"outputs": outputs, "emit": emit, "calibrate": calibrate}
    options |= {"tune": tune, "dims": dims, "fixed": fixed, "state": state, "cache": cache}
    options |= {"seed_weights": seed_weights}
    return compile_sizes(Observer(), model, output, target, settings, shapes, **options)


def compile_sizes(
    observer: Observer,
    model: Model | UpstreamModule,
    output: str | os.PathLike[str],
    target: str | os.PathLike[str] | None,
    settings: Mapping[str, Any] | None,
    shapes: Mapping[str, Sequence[int]] | None,
    *,
    dims: Mapping[str, int | Sequence[int]] | None,
    fixed: Mapping[str, Any] | None,
    state: Mapping[str, str] | None,
    cache: int | None,
    seed_weights: bool = False,
    **options: Any,
) -> Program:
    """One program, or one for each size. Those share the time for tuning, and run one by one."""
    if cache is not None and not (hasattr(cache, "__index__") and 1 < cache <= _MOST_TOKENS):
        raise Error(f"--cache takes from 2 to {_MOST_TOKENS:,} tokens, not {cache}")
    every = sizes.combinations(dims or {})
    bindings = [
        Binding(x, fixed or {}, state or {}, cache and int(cache), seed_weights) for x in every
    ]
    check_destination(folder := Path(output))
    if cache and not (options["emit"] or ir_path(model) or isinstance(model, UpstreamModule)):
        observer.step("import")
        chosen = load_target(target or DEFAULT_TARGET, settings or {})
        bindings = sizes.with_caches(model, chosen, shapes, options["outputs"], bindings)
    options |= {"target": target, "settings": settings, "shapes": shapes}
    if options["emit"] and len(bindings) > 1:
        raise Error("--emit writes the IR of one program; give --dim one size")
    _check_apart(ir_path(model), folder)
    if options["calibrate"] is not None and (cache or len(bindings) > 1):
        observer.step("calibrate")
        opened = partial(
            open_source, new_context(), model, target, settings or {}, shapes, options["outputs"]
        )
        options["calibrated"] = calibrate_once(opened, bindings[-1], options["calibrate"])
    if len(bindings) == 1:
        return compile_observed(observer, model, output, **options, binding=bindings[0])
    options["tune"] = options["tune"] and options["tune"] / len(bindings)
    parallel = not (options["tune"] or observer.after or isinstance(model, UpstreamModule))
    compiler = partial(_compile_size, None if parallel else observer, model, options)
    return Program(folder, sizes.compile_all(compiler, bindings, folder, parallel, observer.step))


def _compile_size(
    observer: Observer | None,
    model: Model | UpstreamModule,
    options: Mapping[str, Any],
    binding: Binding,
    folder: Path,
) -> None:
    compile_observed(observer or Observer(), model, folder, **options, binding=binding)


def _check_apart(text: Path | None, folder: Path) -> None:
    if text and text.resolve().is_relative_to(folder.resolve()):
        raise Error(f"{folder} holds {text.name} and its weights, which would be lost; change -o")


def compile_observed(
    observer: Observer,
    model: Model | UpstreamModule,
    output: str | os.PathLike[str],
    target: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    emit: str | None = None,
    calibrate: str | os.PathLike[str] | None = None,
    tune: float | None = None,
    binding: Binding | None = None,
    calibrated: Mapping[object, Any] | None = None,
    build: bool = True,
) -> Program:
    """Without `build`, the kernels are left to be compiled where they run."""
    if tune is not None and not 0 < tune < float("inf"):
        raise Error(f"--tune takes a positive number of seconds, not {tune}")
    folder, ctx, text = Path(output), new_context(), ir_path(model)
    check_destination(folder)
    _check_apart(text, folder)
    observer.step("import")
    source = open_source(ctx, model, target, settings or {}, shapes, outputs, binding)
    source.weights.calibrated.update(calibrated or {})
    budget = None if tune is None else Budget(tune, bench.open_bench, programs.open_programs)
    module, pipeline = source.module, pipeline_for(source.target, Options(calibrate, budget))
    module.attributes[program.TARGET] = program.to_attribute(source.target.describe())
    module.attributes[program.WEIGHTS] = program.to_attribute(artifact.WEIGHTS)
    manifest = {"backend": source.target.backend, "target": source.target.describe()}
    try:
        stages = _stages(pipeline, source.stage, emit)
        if tune and TILED_STAGE not in stages:
            raise Error(
                f"--tune acts on the stage {TILED_STAGE!r}, which this compilation does not run"
            )
        _lower(ctx, source, stages, pipeline, observer, calibrate)
        manifest |= _signature(module) | {"dims": dict(binding.dims if binding else {})}
        observer.step("emit")
        emitted = None if emit else pipeline.emit(module, source.target, source.weights)
    except DiagnosticException as error:
        # Passes refuse what does not fit. Any other complaint is the user's only if they wrote IR.
        if not (text or isinstance(error, PassFailedException)):
            raise
        raise Error(diagnostic(error)) from error

    files: dict[str, str | bytes]
    report: dict[str, Any]
    if emitted is None:
        report = {"target": source.target.describe(), "stage": emit, "ir": f"{emit}.mlir"}
        files, manifest["stage"] = {f"{emit}.mlir": to_text(module)}, str(emit)
    else:
        report = build_report(
            module, source.target, pipeline.device, emitted.totals, emitted.layers
        )
        if calibration := program.note(module, program.CALIBRATION):
            manifest["calibration"] = calibration
            if calibration.get("guessed"):
                manifest["guessed"] = guessed_scales(module, report["layers"])
        files = {**emitted.files, PAGE: to_html(report)}
        if pipeline.build and build:
            observer.step("compile kernels")
            pipeline.build(emitted)
    files[artifact.REPORT] = json.dumps(report, indent=1) + "\n"
    observer.step("write")
    repacked = emitted.weights if emitted else None
    publish(
        folder, manifest, files, source.weights.used_by(module) if repacked is None else repacked
    )
    return Program(folder, report)


def _stages(pipeline: Pipeline, done: str | None, last: str | None) -> list[str]:
    names = list(pipeline.stages)
    for name in (done, last):
        if name is not None and name not in names:
            raise Error(f"this target has no stage {name!r}; {suggestion(str(name), names)}")
    start = names.index(done) + 1 if done else 0
    end = names.index(last) + 1 if last else len(names)
    if end < start:
        raise Error(f"the IR is at the stage {done!r}, which comes after {last!r}")
    return names[start:end]


def _lower(
    ctx: Context,
    source: Source,
    stages: Sequence[str],
    pipeline: Pipeline,
    observer: Observer,
    calibrate: str | os.PathLike[str] | None,
) -> None:
    module = source.module
    attach_weights(ctx, source.weights)
    after = observer.after or (lambda *_: None)
    after("import", module, source.weights)
    names = list(pipeline.stages)
    if pipeline.resources and source.stage in names[names.index(TILED_STAGE) :]:
        pipeline.resources.check(module)
    if pipeline.completion and source.stage == names[-1]:
        pipeline.completion.apply(ctx, module)
    exact = None
    for stage in stages:
        for each in pipeline.stages[stage]:
            observer.step(each.name)
            if exact is None and pipeline.is_lossy(each):
                exact = program.copy(module), source.weights.copy()
            each.apply(ctx, module)
            if exact and each is pipeline.rounding:
                observer.step("measure what the formats lose")
                measure(exact, (module, source.weights), pipeline.calls(False), calibrate)
                exact = None
            source.weights.drop_unused(module)
            if each is pipeline.stages[stage][-1]:
                module.attributes[program.STAGE] = program.to_attribute(stage)
            after(each.name, module, source.weights)
        if pipeline.resources and stage == TILED_STAGE:
            pipeline.resources.check(module)
    module.verify()


def _signature(module: ModuleOp) -> dict[str, Any]:
    function = program.main_function(module)
    held = {artifact.STATE: program.STATE, "fixed": program.FIXED, "seeded_weights": program.SEEDED}
    proven = not function.attributes.keys().isdisjoint((program.INDEPENDENT, program.MIXING))
    proof = {"mixing": program.note(function, program.MIXING)} if proven else {}
    return {
        "inputs": program.specs(module, program.INPUTS),
        "outputs": program.specs(module, program.OUTPUTS),
        "independent_inputs": program.note(function, program.INDEPENDENT) or [],
        **proof,
        **{key: x for key, name in held.items() if (x := program.note(function, name))},
        "defaults": program.note(function, program.DEFAULTS) or {},
        "empty": program.from_attribute(function.attributes.get(program.EMPTY)) or [],
    }
