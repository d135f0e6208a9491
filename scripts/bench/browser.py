"""A headless Chromium without background networking, for the report's tests and benchmark."""

import os
import shutil

from selenium import webdriver

CHROMIUM_FLAGS = "headless disable-gpu disable-quic no-first-run disable-sync disable-background-networking"


def start_browser() -> webdriver.Chrome | None:
    """Return None unless both chromium and chromedriver are on PATH."""
    chromium, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (chromium and driver):
        return None
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in [
        *CHROMIUM_FLAGS.split(),
        "disable-component-update",
        "window-size=1280,1000",
        *["no-sandbox"] * is_root,
    ]:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(driver))
