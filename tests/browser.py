"""Debian's Chromium, headless. `python tests/browser.py PAGE OUT.png [HEIGHT]` takes a picture."""

import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

from selenium import webdriver


@contextmanager
def chromium(width=1280, height=900):
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    # The sandbox cannot start as root or in most containers. No name resolves, as if offline.
    for flag in (
        *("--headless", "--no-sandbox", "--disable-dev-shm-usage", "--hide-scrollbars"),
        *("--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"),
    ):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        resize(driver, width, height)
        yield driver


def resize(driver, width, height):
    metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)


if __name__ == "__main__":
    with chromium(height=int(sys.argv[3]) if sys.argv[3:] else 900) as browser:
        browser.get(Path(sys.argv[1]).resolve().as_uri())
        browser.save_screenshot(sys.argv[2])
