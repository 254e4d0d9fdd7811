"""Nothing that must be listed can be forgotten."""

import tomllib

from support import ROOT

from accc.backends.backend import backend_of
from accc.runtime.loader import session_class
from accc.targets import builtin_names, load_target
from accc.targets.loader import SETTINGS


def test_the_wheel_has_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        ".".join([package, *path.parent.relative_to(ROOT / folder).parts])
        for folder, package in (("compiler", "accc"), ("runtime", "accc.runtime"))
        for path in (ROOT / folder).rglob("*.py")
    }
    assert set(listed) == found


def test_a_back_end_has_one_name():
    pipelines = {path.parent.name for path in ROOT.glob("compiler/backends/*/pipeline.py")}
    assert pipelines == SETTINGS.keys() == {load_target(x).backend for x in builtin_names()}
    for name, settings in SETTINGS.items():
        assert backend_of(name).settings is settings
        assert settings.__module__ == f"accc.targets.{name}.settings"
        assert session_class(name).__module__ == f"accc.runtime.{name}.session"
