"""On a GPU in float16: a decoder's step, and ResNet-50 at several batches from one folder.

    python benchmarks/gpu_deployment.py [decoding] [sizes] [--layers 30] [--kernels FILE.json]

The decoder has SmolLM2-135M's sizes and 1,024 tokens in its cache. Its peer is torch.compile with a
static cache, under a CUDA graph. A whole step also takes the token from the host, and brings back
the logits. Each of ResNet's batches is timed beside a compile of that batch alone.
"""

import argparse
import fcntl
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import gpu_tools as tools
import torch
import torch_decoder
import transformers
from tuning_layers import networks

import accc
from accc.tools.folders import program_folders

CACHED, CAPACITY, BATCHES = 1024, 1152, (1, 8, 64)
HALF = {"precision": "float16"}


def wall_microseconds(function: Callable[[], Any], rounds: int = 41) -> float:
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def compile_decoder(folder: Path, layers: int) -> float:
    torch_decoder.export(torch_decoder.decoder(layers=layers), folder / "model.onnx")
    start = time.perf_counter()
    accc.compile(folder / "model.onnx", folder / "out", "cuda", HALF, cache=CAPACITY)
    return time.perf_counter() - start


def peer_step(model: torch.nn.Module, ids: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Each call adds the last token again, so the cache has room for all the timed ones."""
    cache = transformers.StaticCache(model.config, max_cache_len=CAPACITY)
    model(ids[:, :-1], past_key_values=cache)
    token, place = ids[:, -1:].clone(), torch.full((1, 1), CACHED, device=ids.device)
    compiled = torch.compile(model, fullgraph=True)
    return lambda: compiled(token, position_ids=place, past_key_values=cache).logits


def decoding(folder: Path, options: argparse.Namespace) -> None:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        compiling = pool.submit(compile_decoder, folder, options.layers)
        model = torch_decoder.decoder(layers=options.layers).cuda()
        ids = torch.randint(model.config.vocab_size, (1, CACHED + 1), device="cuda")
        tools.allow_tf32(False)
        exact = model(ids, use_cache=True)
        step = peer_step(model.half(), ids)
        step()
        seconds = compiling.result()
    with tools.LOCK.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        time_step(folder, options, ids, exact, step, seconds)


def time_step(
    folder: Path, options: argparse.Namespace, ids: Any, exact: Any, step: Any, seconds: float
) -> None:
    session = accc.runtime.load(folder / "out")
    assert isinstance(session, accc.runtime.StatefulSession)
    session.reset(
        {
            f"past_key_values.{i}.{name}": x[:, :, :CACHED].cpu().numpy()
            for i, layer in enumerate(exact.past_key_values.layers)
            for name, x in (("key", layer.keys), ("value", layer.values))
        }
    )
    feed = {"input_ids": ids[:, -1:].cpu().numpy(), "position_ids": [[CACHED]]}
    feed["attention_mask"] = torch.ones(1, CACHED + 1, dtype=torch.long).numpy()

    def ours() -> Any:
        session.length = CACHED
        return session.run(None, feed)[0]

    error = tools.relative_error(torch.from_numpy(ours()), exact.logits[:, -1:].double().cpu())
    whole, (device, each) = wall_microseconds(ours), session.programs[-1].device_seconds()
    peer = tools.microseconds(step, 1, 31)
    graph, token = torch.cuda.CUDAGraph(), torch.empty_like(ids[:, -1:])
    with torch.cuda.graph(graph):
        logits = step()
    host = ids[:, -1:].cpu()
    peer_whole = wall_microseconds(lambda: (token.copy_(host), graph.replay(), logits.cpu()))
    rows = [["On the device", device * 1e6, peer], ["A whole step", whole, peer_whole]]
    tools.table(["", "accc, us", "Peer, us", "Speed-up"], [[*x, x[2] / x[1]] for x in rows])
    print(f"{len(each)} launches; compiled in {seconds:.0f} s; relative error {error:.1e}\n")
    if options.kernels:
        report = json.loads((program_folders(folder / "out")[-1] / "report.json").read_text())
        timed = zip(report["layers"], each, strict=True)
        options.kernels.write_text(json.dumps([{**x, "measured": t} for x, t in timed]))


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def sizes(folder: Path, options: argparse.Namespace) -> None:
    model, rows = networks.resnet(50), []
    whole = accc.compile(model, folder / "all", "cuda", HALF, dims={"batch": BATCHES}).path
    for batch in BATCHES:
        alone = accc.compile(model, folder / "one", "cuda", HALF, dims={"batch": batch}).path
        feed = {"image": torch.randn(batch, 3, 224, 224, device="cuda")}
        sessions = [accc.runtime.load(path) for path in (whole, alone)]
        same = torch.equal(*(x.run(None, feed)[0] for x in sessions))
        times = [
            tools.microseconds(lambda x=x, feed=feed: x.run(None, feed), 1, 31) for x in sessions
        ]
        rows.append([batch, *times, times[0] / times[1], bytes_in(whole) / bytes_in(alone), same])
    head = ["Batch", "Of three, us", "Alone, us", "Time's ratio", "Folder's ratio", "Same result"]
    tools.table(head, rows)


def main() -> None:
    jobs = {"decoding": decoding, "sizes": sizes}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(jobs), metavar="JOB")
    parser.add_argument("--layers", type=int, default=30, help="of the decoder")
    parser.add_argument("--kernels", type=Path, help="a file for each kernel's time")
    options = parser.parse_args()
    print(tools.machine(), "\n")
    for name in options.jobs:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            jobs[name](Path(folder), options)


if __name__ == "__main__":
    main()
