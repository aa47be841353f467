"""A real headless Chromium, found on PATH or named by the variable CHROMIUM."""

import os
import shutil
from contextlib import contextmanager

import pytest

# Left alone, Chromium looks up its maker's hosts at every start.
_OFFLINE = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@contextmanager
def browser_page(**context):
    """A Playwright page. Its `complaints` lists script errors, policy violations and failed requests."""
    playwright = pytest.importorskip("playwright.sync_api")
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    if not path:
        pytest.skip("no Chromium on PATH; install it or set CHROMIUM")
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=path, args=_OFFLINE) as browser:
        page = browser.new_page(**{"viewport": {"width": 1360, "height": 860}} | context)
        page.set_default_timeout(60_000)
        page.complaints = []
        page.on("pageerror", lambda error: page.complaints.append(str(error)))
        page.on("console", lambda message: message.type == "error" and page.complaints.append(message.text))
        yield page
