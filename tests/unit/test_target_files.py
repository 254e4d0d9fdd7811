"""Target files and sizes as people write them."""

import pytest

import accc
from accc.cli.options import parse_shapes
from accc.targets import load_target

TEXT = '# Mine\nbackend = "ila"\nbuffer = "64KiB"\nformat = "float16"\nops = ["conv"]\n'


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.upper().encode(),
        TEXT.replace('"64KiB"', "65536").encode(),
        TEXT.replace("KiB", "k").encode(),
    ],
    ids=["bom", "crlf", "cr", "capitals", "bytes", "k"],
)
def test_spellings_of_one_target(data, tmp_path):
    (path := tmp_path / "ma cible é.toml").write_bytes(data)
    settings = {"buffer": 65536, "format": "float16", "ops": ["conv"]}
    assert load_target(path).settings == load_target("npu", settings).settings


def test_another_encoding_is_named(tmp_path):
    (path := tmp_path / "mine.toml").write_text(TEXT, "utf-16")
    with pytest.raises(accc.Error, match="as TOML in UTF-8"):
        load_target(path)


def test_a_misspelt_key_gets_a_suggestion(tmp_path):
    (path := tmp_path / "mine.toml").write_text(TEXT.replace("format", "fromat"))
    with pytest.raises(accc.Error, match="did you mean 'format'"):
        load_target(path)


@pytest.mark.parametrize("text", ["1x3x224x224", "1,3,224,224", "[1, 3, 224, 224]"])
def test_spellings_of_one_shape(text):
    assert parse_shapes([f"a=b={text}"]) == {"a=b": [1, 3, 224, 224]}
