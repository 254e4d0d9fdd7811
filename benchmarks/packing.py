"""Packs MiniMalloc's eleven hard instances with `accc pack`: as given, shuffled and reversed.

    python benchmarks/packing.py [--peer SECONDS]

With --peer, a plain CP-SAT model (one no-overlap-2d constraint) gets that long on each instance.
"""

import argparse
import csv
import os
import random
import subprocess
import sys
import tempfile
import time
from itertools import combinations
from pathlib import Path

DATA = Path(os.environ.get("ACCC_DATA", Path(__file__).parents[2] / "shared" / "data"))
CAPACITY = 1 << 20

Row = tuple[int, ...]  # id, lower, upper, size


def read(path: Path) -> list[Row]:
    return [tuple(map(int, row)) for row in list(csv.reader(path.read_text().splitlines()))[1:]]


def pack(rows: list[Row], folder: Path) -> str:
    source, result = folder / "in.csv", folder / "out.csv"
    result.unlink(missing_ok=True)
    source.write_text(
        "id,lower,upper,size\n" + "".join(f"{a},{b},{c},{d}\n" for a, b, c, d in rows)
    )
    words = ["pack", str(source), "--capacity", str(CAPACITY), "-o", str(result)]
    start = time.perf_counter()
    if subprocess.run([sys.executable, "-m", "accc", *words], capture_output=True).returncode:
        return "failed"
    seconds, packed = time.perf_counter() - start, read(result)
    assert [row[:4] for row in packed] == rows
    assert all(0 <= at <= CAPACITY - size for *_, size, at in packed)
    for (_, start, end, size, at), (_, lower, upper, other, offset) in combinations(packed, 2):
        assert end <= lower or upper <= start or at + size <= offset or offset + other <= at
    return f"{seconds:.1f}"


def plain_cp_sat(rows: list[Row], seconds: float) -> str:
    from ortools.sat.python import cp_model

    model, solver = cp_model.CpModel(), cp_model.CpSolver()
    interval = model.new_fixed_size_interval_var
    model.add_no_overlap_2d(
        [interval(lower, upper - lower, "") for _, lower, upper, _ in rows],
        [interval(model.new_int_var(0, CAPACITY - size, ""), size, "") for *_, size in rows],
    )
    solver.parameters.max_time_in_seconds = seconds
    return f"{solver.wall_time:.1f}" if solver.solve(model) == cp_model.OPTIMAL else "failed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=float, metavar="SECONDS")
    peer = parser.parse_args().peer
    print("| Instance | Buffers | As given, s | Shuffled, s | Reversed, s | CP-SAT, s |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for path in sorted((DATA / "allocation").glob("*.csv")):
            rows = read(path)
            end = max(row[2] for row in rows)
            backwards = [(name, end - upper, end - lower, n) for name, lower, upper, n in rows]
            forms = rows, random.Random(0).sample(rows, len(rows)), backwards
            cells = [pack(form, Path(folder)) for form in forms]
            cells.append(plain_cp_sat(rows, peer) if peer else "not run")
            print(f"| {path.name[0]} | {len(rows)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
