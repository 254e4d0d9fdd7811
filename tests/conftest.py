import os

import pytest
from hypothesis import settings
from support import has_gpu

# Under CI, only the machine itself may be a reason to skip.
ALLOWED_SKIPS = ("no GPU", "wrong processor", *["no data"] * ("ACCC_DATA_OPTIONAL" in os.environ))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("no GPU")


def forbid_skip(report):
    if os.environ.get("CI") and report.skipped:
        reason = str(report.longrepr[-1]).removeprefix("Skipped: ")
        if not reason.startswith(ALLOWED_SKIPS):
            report.outcome, report.longrepr = "failed", f"CI allows no such skip: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return forbid_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return forbid_skip((yield))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["ACCC_CACHE"] = str(tmp_path_factory.mktemp("cache"))


settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
