"""Helpers shared by the browser tests."""

import io

import numpy as np
from helpers import ROOT, require
from PIL import Image
from playwright.sync_api import expect

AXE_PATH = ROOT / "node_modules" / "axe-core" / "axe.min.js"


def expect_heading(page, heading):
    expect(page.locator("#view h2")).to_have_text(heading)


def get_control(page, label):
    return page.locator(f".controls label:has(span:text-is('{label}')) :is(select, input)")


def take_screenshot(element):
    return np.asarray(Image.open(io.BytesIO(element.screenshot())).convert("RGB"), float)


def run_search(page, query):
    page.get_by_role("textbox", name="Search").click()
    page.keyboard.press("Control+A")
    page.keyboard.type(query)
    return page.locator(".md-search-result__link, .found")


def find_serious_violations(page):
    """Return axe-core's serious and critical violations for the current state of `page`."""
    require(AXE_PATH.is_file(), "axe-core: npm install")
    page.evaluate(AXE_PATH.read_text())
    violations = page.evaluate("axe.run({preload: false, resultTypes: ['violations']})")[
        "violations"
    ]
    return [
        (page.url, violation["id"], violation["nodes"][0]["html"][:150])
        for violation in violations
        if violation["impact"] in ("serious", "critical")
    ]
