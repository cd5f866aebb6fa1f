import re
import shutil

import pytest

_FLAGS = ("background-networking", "component-update", "sync", "quic", "gpu")
_LOCAL = re.compile(r"http://127\.0\.0\.1:|file:")


@pytest.fixture(scope="module")
def tab():
    """One for all of a module's tests, as opening it takes longer than most of them."""
    from playwright.sync_api import expect, sync_playwright

    if (executable := shutil.which("chromium")) is None:
        pytest.skip("needs `chromium` on the PATH")
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=[f"--disable-{flag}" for flag in _FLAGS])
        page, complaints = browser.new_page(), []
        page.on("pageerror", lambda error: complaints.append(error.stack))
        page.on("console", lambda line: "Failed to load resource" in line.text or complaints.append(line.text))
        page.on("request", lambda asked: _LOCAL.match(asked.url) or complaints.append(asked.url))
        yield page, complaints


@pytest.fixture
def page(tab):
    """It may raise no error, break no rule of its policy, and ask no other host for anything."""
    page, complaints = tab
    complaints.clear()
    page.set_viewport_size({"width": 1100, "height": 700})
    page.emulate_media(color_scheme="light")
    yield page
    page.evaluate("localStorage.clear()")
    assert complaints == []
