"""report.html, in a real browser."""

import json
import shutil
from itertools import pairwise

import pytest
import tutorial_files
from browser import chromium, resize
from models import SMALL
from selenium.webdriver import Keys

import accc
from accc.cli.main import main
from accc.report.charts import pareto_front
from accc.report.page import to_html
from accc.report.units import metric, size

HOSTILE = '</script><img src=x onerror="document.title=1">{{ 7 * 7 }}'


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromedriver"):
        pytest.skip("chromium-driver is not installed")
    with chromium() as driver:
        yield driver


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    model = SMALL["residual_block"]()
    model.graph.node[0].name = HOSTILE
    settings = {"buffer": "6KiB", "effort": 1, "ops": "conv,reduce,elementwise"}
    return accc.compile(model, tmp_path_factory.mktemp("report") / "out", settings=settings)


def find(browser, selector):
    return browser.find_elements("css selector", selector)


def visit(browser, path):
    browser.get(path.as_uri())
    assert not browser.get_log("browser")
    assert not browser.execute_script("return performance.getEntriesByType('resource')")


@pytest.mark.slow
def test_the_page_shows_the_report(browser, compiled):
    report = compiled.report
    visit(browser, compiled.path / "report.html")
    objective, moved = (card.text for card in find(browser, "#totals .card")[:2])
    assert "energy times delay" in objective.lower()
    assert size(report["dram_bytes"]) in moved and size(report["floor_bytes"]) in moved
    assert "the accelerator has no matmul" in find(browser, "#places")[0].text
    assert len(find(browser, "#scratchpad rect")) == len(report["scratchpad"]["blocks"])
    heights = [
        sum(bar.rect["height"] for bar in find(browser, f'#traffic [data-layer="{i + 1}"]'))
        for i in range(len(report["layers"]))
    ]
    traffic = [layer["dram_bytes"] for layer in report["layers"]]
    assert heights == pytest.approx([x * max(heights) / max(traffic) for x in traffic], abs=2)

    find(browser, '#traffic [data-layer="1"]')[-1].click()
    assert find(browser, "#layer1 pre")[0].text == report["layers"][0]["nest"]
    assert "invoke mac" in report["layers"][0]["nest"]
    assert HOSTILE in find(browser, "#layer1 summary")[0].text
    assert browser.title == "accc report: npu" and not find(browser, "img")


def large(report, count=700):
    """Every kind of chart, over many layers."""
    layers = [
        report["layers"][i % 3] | {"name": f"block{i}", "seconds": 1e-5} for i in range(count)
    ]
    layers[432] |= {"dram_bytes": 10**6}
    block = {"name": "x", "kind": "tensor", "address": 0, "size": 3000, "fetched": False}
    blocks = [block | {"first": i, "last": i + 1, "spilled": i == 8} for i in range(0, count, 2)]
    points = [{"x": x, "y": y, "chosen": x == 2} for x, y in ((1, 9), (2, 4), (3, 5), (4, 1))]
    return report | {
        "layers": layers,
        "scratchpad": {"capacity": 6144, "blocks": blocks},
        "roofline": {"macs_per_second": 1e11, "bytes_per_second": 1e10, "basis": "modelled"},
        "pareto": [{"title": "Designs", "x_label": "DSPs", "y_label": "s", "points": points}],
        "resources": {"DSPs": {"used": 30, "limit": 120}},
        "accuracy": {"samples": 9, "metrics": [{"name": "top-1", "value": 0.5, "reference": 0.75}]},
    }


@pytest.mark.slow
def test_700_layers_stay_readable(browser, compiled, tmp_path):
    (page := tmp_path / "report.html").write_text(to_html(large(compiled.report)), "utf-8")
    visit(browser, page)
    for width in (420, 1280):
        resize(browser, width, 900)
        sizes = "return [document.documentElement.scrollWidth, document.body.scrollHeight]"
        wide, high = browser.execute_script(sizes)
        assert wide <= width and high < 6 * 900
    ticks = [tick.rect for tick in find(browser, "#traffic .x span")]
    assert all(a["x"] + a["width"] < b["x"] for a, b in pairwise(ticks))
    totals = find(browser, "#totals")[0].text
    assert "25% of 120" in totals and "float model: 0.75" in totals and "49% of 6 KiB" in totals
    counts = {"#scratchpad rect.spilled": 1, "#roofline circle": 700, "#pareto0 circle.tile": 1}
    assert {selector: len(find(browser, selector)) for selector in counts} == counts

    find(browser, "#zoom")[0].send_keys(Keys.END)
    assert find(browser, '#traffic [data-layer="433"]')[0].rect["width"] > 20
    assert len(find(browser, "#traffic .x span")) == 350
    next(x for x in find(browser, ".heading button") if x.text == "Traffic").click()
    assert find(browser, "#layers details")[0].get_attribute("id") == "layer433"
    find(browser, "#filter")[0].send_keys("block69")
    assert find(browser, "#count")[0].text == "11 of 700"
    assert len(find(browser, "#layers details:not([hidden])")) == 11
    assert not browser.get_log("browser")


def test_eval_adds_the_accuracy(tmp_path, monkeypatch, capsys):
    tutorial_files.write(tmp_path)
    monkeypatch.chdir(tmp_path)
    folder = accc.compile("model.onnx", "out", settings={"residency": "off"}).path
    (folder / "notes.txt").write_text("mine")
    words = "eval out --model model.onnx --data data.npz --limit 8 --report"
    assert [main(words.split()) for _ in range(2)] == [0, 0]
    accuracy = json.loads((folder / "report.json").read_text())["accuracy"]
    assert accuracy["samples"] == 8
    assert accuracy["metrics"][0] == {"name": "accuracy", "value": 1, "reference": 1}
    assert "float model: 100.00%" in (folder / "report.html").read_text("utf-8")
    assert (folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("target", ["vta,flexasr,hlscnn", "cuda", "opencl", "fpga"])
@pytest.mark.slow
def test_every_back_end_has_a_page_and_a_summary(target, tmp_path, capsys):
    tutorial_files.write(tmp_path)
    assert (
        main([str(tmp_path / "model.onnx"), "-o", str(tmp_path / "out"), "--target", target]) == 0
    )
    assert "995,648" in capsys.readouterr().out
    assert "conv3" in (tmp_path / "out/report.html").read_text("utf-8")


def test_units_and_fronts():
    assert list(map(size, (0, 1000, 1536, 1 << 20))) == ["0 B", "1000 B", "1.5 KiB", "1 MiB"]
    assert [metric(999_900, "s"), metric(0.0025, "s"), metric(0.25)] == ["1 Ms", "2.5 ms", "0.25"]
    points = [(3, 1), (1, 5), (1, 6), (2, 5), (3, 1), (4, 1)]
    assert pareto_front(points, tuple) == [(1, 5), (3, 1), (3, 1)]
