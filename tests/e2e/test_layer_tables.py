"""SCALE-Sim's topology files as models."""

import pytest

import accc

HEADER = "Layer name, IFMAP Height, IFMAP Width, Filter Height, Filter Width, "
HEADER += "Channels, Num Filter, Strides,\n"


def cycles(tmp_path, text):
    (tmp_path / "layers.csv").write_text(text)
    program = accc.compile(tmp_path / "layers.csv", tmp_path / "out", "systolic", {"array": 16})
    return {x["name"]: (x["shape"], x["array_cycles"]) for x in program.report["layers"]}


def test_convolutions(tmp_path):
    found = cycles(
        tmp_path, HEADER + "stem, 34, 34, 3, 3, 3, 16, 1,\nmix, 32, 32, 1, 1, 16, 24, 2,\n"
    )
    assert found["stem"] == ([1, 16, 32, 32], 2 * (46 + 32 * 32))
    assert found["mix"] == ([1, 24, 17, 17], 2 * (46 + 17 * 17))


def test_products_and_repeated_names(tmp_path):
    found = cycles(tmp_path, "Layer;M;N;K\nfc;100;30;50\nfc;1;16;16\n")
    assert found == {"fc": ([100, 30], 4 * 2 * (46 + 100)), "fc@3": ([1, 16], 47)}


@pytest.mark.parametrize(
    "header",
    [
        HEADER.replace("IFMAP Height", "IFMAP Width"),
        HEADER.replace("Channels, Num Filter, Strides", "channel, num filters, stride"),
        HEADER + "\nA heading,\n",
    ],
)
def test_a_header_as_scale_sim_s_own_files_have_it(header, tmp_path):
    found = cycles(tmp_path, header + "x, 9, 5, 3, 2, 2, 4, 1,\n")
    assert found == {"x": ([1, 4, 7, 4], 46 + 7 * 4)}


def test_dp_in_a_name_is_depthwise(tmp_path):
    found = cycles(tmp_path, HEADER + "Conv_DP, 6, 6, 3, 3, 8, 2, 1,\n")
    assert found == {"Conv_DP": ([1, 16, 4, 4], 46 + 4 * 4)}


def test_a_column_that_is_not_used_is_named(tmp_path, caplog):
    cycles(tmp_path, "Layer,M,N,K,Sparsity,Batch size\nx,2,3,4,2:4,1\n")
    assert "'sparsity'" in caplog.text and "'batch size'" not in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n", "needs a header"),
        (HEADER, "lists no layer"),
        (HEADER + "x, 3, 3, 5, 5, 1, 1, 1,\n", "line 2: its 5x5 filter is larger"),
        (HEADER + "x, 3, 3, 1, 1, 1, 1, 0,\n", "strides must be 1 or more"),
        ("Layer,M,N,K\na,1,2,3\nb,1,2,3\nTotal,2,4,6\n", "line 4: it adds up the rows"),
        ("Layer,M,N,K\nx,1,999999,999999\n", "over 2 GiB"),
    ],
)
def test_a_bad_table_is_refused(text, message, tmp_path):
    with pytest.raises(accc.Error, match=message):
        cycles(tmp_path, text)
