"""The packer against brute force and on MiniMalloc's instances, and `accc pack`."""

import json
import random
from itertools import combinations

import pytest
from support import data_file

from accc.cli.buffer_table import read_table
from accc.cli.main import main
from accc.scheduling.errors import InvalidSolution
from accc.scheduling.packing import Buffer, search, solve
from accc.scheduling.packing.validate import validate


def clash(a, at, b, other):
    meet = max(a.lower, b.lower) < min(a.upper, b.upper)
    return meet and max(at, other) < min(at + a.size, other + b.size)


def can_pack(buffers, capacity, offsets=()):
    if len(offsets) == len(buffers):
        return True
    new = buffers[len(offsets)]
    return any(
        can_pack(buffers, capacity, (*offsets, at))
        for at in range(0, capacity - new.size + 1, new.alignment)
        if not any(clash(new, at, *placed) for placed in zip(buffers, offsets, strict=False))
    )


def assert_packs(buffers, capacity):
    placed = list(zip(buffers, solve(buffers, capacity).offsets, strict=True))
    assert all(0 <= at <= capacity - b.size and at % b.alignment == 0 for b, at in placed)
    assert not any(clash(*a, *b) for a, b in combinations(placed, 2))


def full_memory(draw, capacity, alignments):
    """Buffers that fill the memory at every time, so that some have no packing."""
    buffers = []
    for time in range(7):
        free = capacity - sum(b.size for b in buffers if b.upper > time)
        while free:
            size = draw.randint(1, min(free, 4))
            buffers.append(Buffer(time, time + draw.randint(1, 4), size, draw.choice(alignments)))
            free -= size
    return buffers


@pytest.mark.parametrize("alignments", [[1], [1, 1, 1, 2]])
def test_the_search_agrees_with_brute_force(alignments, monkeypatch):
    monkeypatch.setattr(search, "first_fit", lambda part: None)
    monkeypatch.setattr(search, "_GREEDY_SHARE", 0)
    draw, verdicts = random.Random(0), set()
    for _ in range(150 if alignments == [1] else 12):
        buffers = full_memory(draw, capacity := draw.randint(5, 7), alignments)
        verdicts.add(possible := can_pack(buffers, capacity))
        if possible:
            assert_packs(buffers, capacity)
        else:
            solution = solve(buffers, capacity)
            assert solution.offsets is None and solution.proven
    assert verdicts == {True, False}


@pytest.mark.parametrize(
    "name", [*"AH", *(pytest.param(name, marks=pytest.mark.slow) for name in "BCDEFGIJK")]
)
def test_hard_instances_shuffled_and_reversed(name):
    buffers = read_table(data_file(f"allocation/{name}.1048576.csv")).buffers
    random.Random(0).shuffle(buffers)
    assert_packs([Buffer(-b.upper, -b.lower, b.size) for b in buffers], 1 << 20)
    if name == "A":
        assert not solve(buffers, 1 << 20, effort=0).proven


def test_the_validator_names_an_overlap():
    with pytest.raises(InvalidSolution, match="buffers 0 and 1 overlap at time 1"):
        validate([Buffer(0, 2, 4), Buffer(1, 3, 4)], [0, 3], 8)


PLAIN = "id,lower,upper,size\na,0,2,2048\nb,1,3,1024\nc,2,4,2048\n"
PACKED = "id,lower,upper,size,offset\na,0,2,2048,0\nb,1,3,1024,2048\nc,2,4,2048,0\n"


def pack(tmp_path, content, capacity="3KiB", *more):
    (tmp_path / "in.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    paths = str(tmp_path / "in.csv"), "-o", str(tmp_path / "out.csv")
    return main(["pack", *paths, "--capacity", capacity, *more])


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PACKED,
        PACKED.replace(",0\n", ",\n"),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace(",", "\t"),
        "Buffers\n\n" + PLAIN.replace(",", "; ").replace("size", "Size") + ";;;\n# the end\n",
        PLAIN.replace("2048", '"2,048"').replace("1024", "1024.0"),
    ],
)
def test_files_as_people_save_them(content, tmp_path):
    assert pack(tmp_path, content) == 0
    assert (tmp_path / "out.csv").read_text() == PACKED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,0,2,8\n", "needs a header"),
        (PLAIN + "d,0,1,1.024\n", "line 5: size is '1.024'"),
        (PLAIN + "d,0,1,1.05E+06\n", "line 5: size is '1.05E+06'"),
        (PLAIN + "d,3,1,8\n", "line 5: it ends at 1, before it starts at 3"),
        (PLAIN + "d,0,1,1,024\n", "line 5: it has 5 cells"),
        (PLAIN + "Total,3,9,5120\n", "line 5: it is the total"),
        (PLAIN + "a,8,9,8\n", "line 5: the id 'a' is on line 2 too"),
    ],
)
def test_bad_rows_are_named(content, message, tmp_path, capsys):
    assert pack(tmp_path, content) == 2
    assert message in capsys.readouterr().err


def test_no_packing_exits_with_1_and_writes_nothing(tmp_path, capsys):
    assert pack(tmp_path, PLAIN, "3071", "--json") == 1
    result = json.loads(capsys.readouterr().out)
    assert (result["status"], result["lower_bound_bytes"]) == ("infeasible", 3072)
    assert not (tmp_path / "out.csv").exists()


def test_only_an_earlier_result_is_replaced(tmp_path):
    assert pack(tmp_path, PLAIN) == pack(tmp_path, PLAIN + "d,8,9,8\n") == 0
    (tmp_path / "out.csv").write_text(mine := PACKED + "mine,1,2,3,4\n")
    assert pack(tmp_path, PLAIN) == 2
    assert (tmp_path / "out.csv").read_text() == mine


@pytest.mark.parametrize(
    ("content", "capacity", "offsets"),
    [
        ("id,lower,upper,size,gaps\nkv,0,9,8,3-6\ntmp,3,6,8,\n", 8, [0, 0]),
        ("id,lower,upper,size,gaps\nkv,0,9,8,3-6@0:2\ntmp,3,6,6,\n", 8, [0, 2]),
        ("id,lower,upper,size,gaps\nkv,0,9,8,3-5\ntmp,3,6,8,\n", 8, None),
        ("id,lower,upper,size,offset\nio,0,9,4,2\ntmp,3,6,6,\n", 12, [2, 6]),
        ("id,lower,upper,size,offset\nio,0,9,4,2\ntmp,3,6,6,\n", 11, None),
        ("buffer_id,start,end,size\np,0,2,6\nq,3,5,6\n", 6, [0, 0]),
        ("buffer_id,start,end,size\np,0,3,6\nq,3,5,6\n", 6, None),
    ],
)
def test_gaps_fixed_offsets_and_older_headers(content, capacity, offsets, tmp_path):
    assert pack(tmp_path, content, str(capacity)) == (offsets is None)
    if offsets:
        lines = (tmp_path / "out.csv").read_text().splitlines()[1:]
        assert [int(line.split(",")[-1]) for line in lines] == offsets


def test_an_id_in_another_code_page_keeps_its_bytes(tmp_path):
    assert pack(tmp_path, PLAIN.replace("a,", "буфер,").encode("cp1251")) == 0
    assert (tmp_path / "out.csv").read_bytes() == PACKED.replace("a,", "буфер,").encode("cp1251")
