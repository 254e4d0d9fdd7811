"""The commands of the README and of the manual.

A block that opens with ```sh run or ```python run is executed. Those of a page run in order, in a
folder that holds examples/ and what examples/tutorial_files.py writes. Every other `accc` command
must at least parse.
"""

import os
import re
import shlex
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import tutorial_files
from support import ROOT, command

from accc.cli.main import parse

PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page):
    """The language, the mark and the text of each fenced block."""
    pattern = r"^```(\w*) ?(\w*)\n(.*?)^```$"
    return re.findall(pattern, PAGES[page].read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if any(x[1] == "run" for x in blocks(p))])
def test_marked_blocks_run(page, tmp_path):
    tutorial_files.write(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    programs = {"sh": ["bash", "-euo", "pipefail", "-c"], "python": [sys.executable, "-c"]}
    for language, mark, text in blocks(page):
        if mark == "run":
            result = subprocess.run(
                [*programs[language], text],
                cwd=tmp_path,
                env=os.environ | {"PATH": path},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                check=False,
            )
            assert result.returncode == 0, f"{text}\n{result.stdout}\n{result.stderr}"


@pytest.mark.parametrize("page", PAGES)
def test_commands_parse(page):
    for language, _, text in blocks(page):
        for line in text.replace("\\\n", " ").splitlines() if language == "sh" else ():
            if line.startswith("accc ") and not re.search("--help|--version", line):
                parse(shlex.split(re.split(r" (?:2?>|\||&&|;)", line)[0], comments=True)[1:])


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[page].read_text("utf-8"), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


def test_help_is_light_and_every_command_has_an_example_that_parses():
    for path in ROOT.glob("compiler/cli/commands/[!_]*.py"):
        module = import_module(f"accc.cli.commands.{path.stem}")
        assert parse(shlex.split(module.EXAMPLE.partition(" >")[0])[1:])[0] is module
    result = command("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "example:\n  accc " in result.stdout
    assert not re.findall(r"\| +(numpy|xdsl|onnx|rich)$", result.stderr, re.MULTILINE)
