"""Headless browsers, and what the tests of the pages do in them."""

import io
import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image, ImageColor

CHROMIUM = shutil.which("chromium")
FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
requires_chromium = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
requires_firefox = pytest.mark.skipif(FIREFOX is None, reason="needs firefox-esr or firefox on PATH")
requires_poppler = pytest.mark.skipif(shutil.which("pdftotext") is None, reason="needs poppler-utils")

TIMEOUT_SECONDS = 120
PAGE_CHECKS = Path(__file__).with_name("page_checks.js").read_text("utf-8")
NO_WEBGL = """
const getContext = HTMLCanvasElement.prototype.getContext;
HTMLCanvasElement.prototype.getContext = function (kind, ...rest) {
  return kind.includes("webgl") ? null : getContext.call(this, kind, ...rest);
};
"""


@contextmanager
def launch_chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        software_webgl = ["--enable-unsafe-swiftshader"]
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=software_webgl)
        yield browser
        browser.close()


@contextmanager
def open_page(browser, path, webgl=True, size=(1100, 800)):
    """Every use of a page also checks that it logs no error and requests no other file."""
    page, errors, requests = browser.new_context().new_page(), [], []
    page.set_viewport_size({"width": size[0], "height": size[1]})
    page.set_default_timeout(1000 * TIMEOUT_SECONDS)
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("request", lambda request: requests.append(request.url))
    page.add_init_script(PAGE_CHECKS + ("" if webgl else NO_WEBGL))
    page.goto(path.as_uri())
    try:
        yield page
    finally:
        page.context.close()
        assert not errors
    assert {url.partition("#")[0] for url in requests if not url.startswith(("blob:", "data:"))} == {
        path.as_uri()
    }


def wait_until_drawn(page, selector):
    page.evaluate("selector => checks.waitUntilDrawn(document.querySelector(selector))", selector)
    assert page.locator(selector).is_visible()
    return page.locator(selector)


def locate_figure(page, name):
    return wait_until_drawn(page, f"[data-figure={name}]")


def click_download(page, button):
    with page.expect_download() as download:
        button.click()
    return download.value.path()


def read_svg_texts(path):
    return ["".join(text.itertext()) for text in ElementTree.parse(path).iterfind(".//{*}text")]


def decode_image(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB")).astype(int)


def find_pixels(image, code):
    return np.argwhere(np.abs(image - ImageColor.getrgb(code)).max(axis=2) < 6)


def read_pdf_pages(path):
    """Return the text of each page. Text outside the paper is not extracted."""
    result = subprocess.run(["pdftotext", path, "-"], check=True, capture_output=True, encoding="utf-8")
    return result.stdout.split("\f")[:-1]


def render_pdf_page(path, index):
    command = ["pdftoppm", "-png", "-r", "96", "-f", str(index + 1), "-l", str(index + 1), path]
    return decode_image(subprocess.run(command, check=True, capture_output=True).stdout)


class Marionette:
    """A client of Firefox's built-in remote protocol. Playwright drives only its own build of Firefox."""

    def __init__(self, connection):
        self._stream = connection.makefile("rwb")
        self._read_message()
        self.send_command("WebDriver:NewSession")
        self.send_command("WebDriver:SetTimeouts", script=1000 * TIMEOUT_SECONDS)

    def send_command(self, name, **parameters):
        message = json.dumps([0, 1, name, parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._read_message()
        assert error is None, error
        return result.get("value", result) if isinstance(result, dict) else result

    def evaluate(self, expression):
        return self.send_command(
            "WebDriver:ExecuteScript", script=f"{PAGE_CHECKS}; return {expression};", args=[]
        )

    def send_keys(self, selector, text):
        element = self.send_command("WebDriver:FindElement", using="css selector", value=selector)
        self.send_command("WebDriver:ElementSendKeys", id=next(iter(element.values())), text=text)

    def _read_message(self):
        length = b"".join(iter(lambda: self._stream.read(1).strip(b":"), b""))
        return json.loads(self._stream.read(int(length)))


@contextmanager
def launch_firefox(profile):
    """With port 0, Firefox picks a free port and writes it to a file in `profile`."""
    (profile / "user.js").write_text('user_pref("marionette.port", 0);')
    command = [FIREFOX, "--headless", "--marionette", "--no-remote", "--profile", profile]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            port_file, deadline = profile / "MarionetteActivePort", time.monotonic() + TIMEOUT_SECONDS
            while not (port_file.exists() and port_file.read_text()):
                assert process.poll() is None and time.monotonic() < deadline, "Firefox did not start."
                time.sleep(0.1)
            address = "127.0.0.1", int(port_file.read_text())
            with socket.create_connection(address, 2 * TIMEOUT_SECONDS) as connection:
                yield Marionette(connection)
        finally:
            process.terminate()
