"""The articles' figures, mobile and print layouts, sub-path hosting and page weight."""

import re

import numpy as np
import pytest
from browsing import expect_heading, find_serious_violations, run_search, take_screenshot
from playwright.sync_api import expect

LOOKS, CNN_SLUG = "vgg16/looks.html", "six-layer-network"
LEARNS = f"{CNN_SLUG}/learns.html"
PHONE = {"viewport": {"width": 375, "height": 800}}


def measure_receptive_fields(page, grids):
    """Return each panel's receptive field as [top, left, height, width] in cells, or None."""
    boxes = []
    for panel, grid in zip(page.locator(".cells").all(), grids, strict=True):
        frame, box = panel.bounding_box(), panel.locator(".seen").bounding_box()
        sides = box and [box["y"] - frame["y"], box["x"] - frame["x"], box["height"], box["width"]]
        boxes.append(sides and [round(side * grid / frame["width"]) for side in sides])
    return boxes


def test_selected_cell_shows_receptive_field_on_earlier_grids(demo, open_page):
    page = open_page(demo.site.as_uri(), LEARNS, reduced_motion="reduce")
    grids, conv4 = (8, 8, 16, 16, 32, 32, 32), page.get_by_label("Cells of conv4")
    side = conv4.bounding_box()["width"] / 16
    conv4.hover(position={"x": 9.5 * side, "y": 5.5 * side})
    expected = [[5, 9, 1, 1], [4, 8, 3, 3], [6, 14, 10, 10], [5, 13, 12, 12], [4, 12, 14, 14]]
    assert measure_receptive_fields(page, grids) == [None, None, *expected]
    conv4.press("ArrowLeft")
    assert measure_receptive_fields(page, grids)[-1] == [4, 10, 14, 14]
    expect(page.get_by_role("status")).to_have_text(
        "Row 5, column 8 of conv4 has a receptive field of 14 × 14 pixels."
    )


def test_figures_render_without_javascript(demo, open_page):
    page = open_page(root := demo.site.as_uri(), LEARNS, java_script_enabled=False)
    boxes = measure_receptive_fields(page, (8, 8, 16, 16, 32, 32, 32))
    assert (boxes[0], boxes[1], boxes[-1]) == ([4, 4, 1, 1], [3, 3, 3, 3], [2, 2, 32, 32])
    expect(page.get_by_text("Point at another cell")).to_be_hidden()
    page.goto(f"{root}/{LOOKS}")
    stages = page.locator(".stages > li")
    expect(stages.nth(1)).to_contain_text("block1_conv1 64 maps of 224 × 224")
    expect(stages.last).to_contain_text("espresso")
    assert take_screenshot(stages.nth(1).locator("img").first).std() > 10


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("path", [LOOKS, LEARNS])
def test_print_has_dark_text_and_no_page_breaks_in_images(path, scheme, demo, open_page):
    page = open_page(demo.site.as_uri(), path, color_scheme=scheme)
    page.emulate_media(media="print")
    for text in ("h1", "article > p", "figcaption"):
        screenshot = take_screenshot(page.locator(f"{text}:visible").first)
        assert np.median(screenshot) > 240 and screenshot.min() < 110, text
    count_unprintable = """pictures => pictures.filter(picture => {
        while (picture && getComputedStyle(picture).breakInside !== "avoid")
            picture = picture.parentElement;
        return !picture || getComputedStyle(picture).printColorAdjust !== "exact";
    }).length"""
    pictures = page.locator("article :is(img, .mosaic, .sprite, .cells, .chart)")
    assert pictures.count() > 40 and pictures.evaluate_all(count_unprintable) == 0


def test_mobile_labels_and_captions_are_legible(demo, open_page):
    page = open_page(root := demo.site.as_uri(), "index.html", **PHONE)
    sizes = "all => all.map(t => parseFloat(getComputedStyle(t).fontSize) * t.getScreenCTM().a)"
    find_clipped = (
        "all => all.filter(e => e.scrollWidth > e.clientWidth + 1).map(e => e.textContent)"
    )
    for path in (
        LEARNS,
        f"{CNN_SLUG}/trust.html",
        f"{CNN_SLUG}/findings.html",
        "vgg16/architecture.html",
    ):
        page.goto(f"{root}/{path}")
        assert min(page.locator("article svg text").evaluate_all(sizes)) >= 11, path
        assert (
            page.locator(".caption, figcaption, .scroll:has(.layers)").evaluate_all(find_clipped)
            == []
        )


def test_table_has_scroll_shadow_on_overflowing_side(demo, open_page):
    table = open_page(demo.site.as_uri(), LEARNS, **PHONE).locator(".scroll:has(.confusion)")

    def detect_shadows():
        return (take_screenshot(table)[2, [2, -3], 0] < 220).tolist()

    assert detect_shadows() == [False, True]
    table.evaluate("table => table.scrollTo(table.scrollWidth, 0)")
    assert detect_shadows() == [True, False]


def test_search_finds_a_word_after_a_bracket(demo, open_page):
    results = run_search(open_page(demo.site.as_uri(), "index.html"), "Selvaraju")
    expect(results.first).to_have_attribute("href", re.compile(LOOKS), timeout=15_000)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_404_page_links_home_under_sub_path(scheme, demo, serve_site, chromium):
    root, requested_urls = serve_site(demo.site), []
    with chromium.new_page(color_scheme=scheme) as page:
        page.on("request", lambda request: requested_urls.append(request.url))
        # GitHub Pages serves 404.html for a missing page.
        page.route("**/gone.html", lambda r: r.fulfill(status=404, path=demo.site / "404.html"))
        page.goto(f"{root}/vgg16/old/gone.html")
        expect(page.get_by_role("link")).to_have_attribute("href", f"{root}/index.html")
        assert (
            all(url.startswith(root) for url in requested_urls)
            and find_serious_violations(page) == []
        )


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_transient_states_have_no_serious_axe_violations(scheme, demo, open_page):
    page = open_page(
        root := demo.site.as_uri(), "vgg16/photos.html?photo=gone", color_scheme=scheme
    )
    expect(page.locator("#view .warning")).to_be_visible()
    violations = find_serious_violations(page)
    page.goto(f"{root}/vgg16/architecture.html")
    expect(run_search(page, "coffee").first).to_be_visible(timeout=15_000)
    page.wait_for_function("!document.getAnimations().length")
    assert violations + find_serious_violations(page) == []


def measure_filter_view_bytes(page):
    """Return the bytes loaded for filter 11's view, excluding the theme's files."""
    expect_heading(page, "Filter 11")
    page.wait_for_load_state("networkidle")
    entries = page.evaluate("performance.getEntries().map(e => [e.name, e.decodedBodySize ?? 0])")
    theme = r"/assets/(javascripts|stylesheets)/|/search/"
    return sum(size for name, size in entries if not re.search(theme, name))


@pytest.mark.parametrize("layer", ["conv1", "conv6"])
def test_filter_view_loads_under_500_kb(layer, demo, serve_site, open_page):
    page = open_page(serve_site(demo.site), f"{CNN_SLUG}/layer-{layer}.html#filter-11")
    assert 50_000 < measure_filter_view_bytes(page) < 500_000


@pytest.mark.slow
@pytest.mark.parametrize("layer", ["block1-conv1", "block3-conv3", "block5-conv3"])
def test_vgg16_filter_view_loads_under_500_kb(layer, vgg16_site, serve_site, open_page):
    page = open_page(serve_site(vgg16_site), f"vgg16/layer-{layer}.html#filter-11")
    assert 50_000 < measure_filter_view_bytes(page) < 500_000
