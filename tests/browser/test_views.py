"""Navigates the site in Chromium, from an unzipped copy and from a server."""

import re
import zipfile

import numpy as np
import pytest
from browsing import (
    expect_heading,
    find_serious_violations,
    get_control,
    run_search,
    take_screenshot,
)
from helpers import MARKUP_NAMES, read_mosaics, read_study
from PIL import Image
from playwright.sync_api import expect

CNN_SLUG = "six-layer-network"
STUDY_PAGES = ["learns", "findings", "images", "trust", "classes", "architecture", "about"]
VIEWS = [
    "index.html",
    "vgg16/looks.html",
    "vgg16/photos.html?photo=chelsea.png",
    *(f"{CNN_SLUG}/{name}.html" for name in [*STUDY_PAGES, "layer-conv2"]),
    f"{CNN_SLUG}/layer-conv1.html#filter-1",
    f"{CNN_SLUG}/layer-conv6.html#filter-11",
    f"{CNN_SLUG}/classes.html?class=10",
    f"{CNN_SLUG}/images.html?image=%230",
]


@pytest.fixture(scope="module")
def unzipped_url(demo, tmp_path_factory):
    with zipfile.ZipFile(demo.folder / "atlas" / "site.zip") as archive:
        archive.extractall(directory := tmp_path_factory.mktemp("sent") / "a report")
    return directory.as_uri()


@pytest.fixture(params=["from disk", "under a sub-path"])
def root(request, demo, unzipped_url, serve_site):
    return unzipped_url if request.param == "from disk" else serve_site(demo.site)


def test_every_view_loads_and_fits_mobile_viewport(root, open_page):
    page = open_page(root, "index.html", viewport={"width": 390, "height": 800})
    for view in VIEWS:
        page.goto(f"{root}/{view}")
        expect(page.locator("#view h2" if re.search("[#?]", view) else "h1")).to_be_visible()
        page.evaluate(
            "Promise.all([...document.images].map(i => (i.loading = 'eager', i.decode())))"
        )
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, view


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_views_have_no_serious_axe_violations(scheme, demo, open_page):
    page, violations = open_page(root := demo.site.as_uri(), "index.html", color_scheme=scheme), []
    for view in VIEWS:
        page.goto(f"{root}/{view}")
        expect(page.locator("#view h2" if re.search("[#?]", view) else "h1")).to_be_visible()
        violations += find_serious_violations(page)
    assert violations == []


def test_navigates_from_diagram_to_filter_and_back(root, open_page, demo):
    study = read_study(demo.folder / "atlas", 1)
    top = study["layers"][3]["top"]
    strongest = np.argsort([-values[0] for values in top["value"]])
    page = open_page(root, f"{CNN_SLUG}/architecture.html")
    page.locator(".diagram a", has_text="conv4").click()
    get_control(page, "Sort by").select_option("strength")
    page.locator(".filters .card").first.click()
    expect_heading(page, f"Filter {strongest[0]}")
    page.keyboard.press("ArrowRight")
    expect_heading(page, f"Filter {strongest[1]}")
    page.go_back()
    expect_heading(page, f"Filter {strongest[0]}")
    page.locator("button.tile").nth(5).click()
    expect(page.locator(".source b").first).to_have_text(
        study["images"][top["image"][strongest[0]][5]]
    )
    box, frame = (
        page.locator(f".source {part}").first.bounding_box() for part in (".box", ".window")
    )
    corner = [(box[axis] - frame[axis]) / frame["width"] * 32 for axis in "yx"]
    assert corner == pytest.approx(2 * np.array(top["cell"][strongest[0]][5]) - 6, abs=0.1)
    page.locator("section", has_text="Excited by").locator("a").first.click()
    expect(page).to_have_url(re.compile(r"layer-conv3\.html#filter-\d+"))
    page.get_by_role("link", name="All filters").click()
    get_control(page, "Show").select_option("border")
    flagged = [
        f for f in study["findings"] if (f["kind"], f.get("layer")) == ("border-filter", "conv3")
    ]
    expect(page.locator("#results .card:visible")).to_have_count(
        sum(len(f["filters"]) for f in flagged)
    )


def test_tile_matches_mosaic_pixels(demo, open_page):
    page = open_page(demo.site.as_uri(), f"{CNN_SLUG}/layer-conv2.html#filter-21")
    mosaic = read_mosaics(demo.site / CNN_SLUG / "layer-conv2.html")[21]

    def assert_pixels_match(element, pixels):
        screenshot = take_screenshot(element)
        centres = ((np.arange(len(pixels)) + 0.5) * len(screenshot) / len(pixels)).astype(int)
        assert np.abs(screenshot[centres][:, centres] - pixels).mean() < 3

    assert_pixels_match(page.locator(".tile .sprite").nth(6), mosaic[5:10, 10:15])
    page.keyboard.press("Escape")
    assert_pixels_match(page.locator("[data-item='filter 21'] .mosaic"), mosaic)


def test_photo_view_controls_update_heatmap(root, open_page, demo):
    page = open_page(root, "vgg16/photos.html?photo=coffee.png")
    expect_heading(page, "coffee.png")
    get_control(page, "Method").select_option("mean_activation")
    picture = page.locator("figure .layered")
    screenshot = take_screenshot(picture)
    expected = Image.open(demo.site / "vgg16/pictures/photo-2-mean_activation.jpg")
    assert np.abs(screenshot - expected.resize(screenshot.shape[1::-1])).mean() < 3
    for label, index in (("Method", 4), ("Class", 2), ("Layer", 2)):
        get_control(page, label).select_option(index=index)
        assert np.abs(screenshot - (screenshot := take_screenshot(picture))).mean() > 1, label
    get_control(page, "Opacity").fill("0")
    assert (
        np.median(np.abs(take_screenshot(picture) - take_screenshot(page.locator(".pointable"))))
        < 3
    )


def test_photo_and_filter_views_link_to_each_other(root, open_page):
    page = open_page(root, f"{CNN_SLUG}/images.html?group=explained")
    page.locator("#results .card").first.click()
    name = page.locator("#view h2").inner_text()
    cell_details = page.locator("#view [aria-live]")
    initial_text = cell_details.inner_text()
    page.locator(".pointable").hover(position={"x": 20, "y": 20})
    expect(cell_details).not_to_have_text(initial_text, use_inner_text=True)
    page.locator("section section", has_text="Why").locator("a").first.click()
    expect(page.locator("section", has_text="Photos").get_by_text(name, exact=True)).to_be_visible()


def test_search_finds_layers_classes_and_photos(root, open_page):
    page = open_page(root, "index.html")
    targets = {"conv4": "layer-conv4.html", "galaxies": "class=14", "chelsea": "photo=chelsea"}
    for query, target in targets.items():
        result = run_search(page, query).and_(page.locator(f'[href*="{target}"]')).first
        expect(result).to_be_attached(timeout=15_000)
    result.click()
    expect_heading(page, "chelsea.png")


def test_articles_and_mosaics_render_without_javascript(demo, open_page):
    page = open_page(demo.site.as_uri(), f"{CNN_SLUG}/learns.html", java_script_enabled=False)
    page.get_by_role("link", name="All 32 filters").first.click()
    assert take_screenshot(page.locator("#filter-3")).std() > 10


def test_home_page_warns_when_opened_inside_zip(demo, open_page, chromium, tmp_path):
    advice = "extract all of it"
    expect(open_page(demo.site.as_uri(), "index.html").get_by_text(advice)).to_be_hidden()
    (tmp_path / "index.html").write_bytes((demo.site / "index.html").read_bytes())
    with chromium.new_page() as page:
        page.goto((tmp_path / "index.html").as_uri())
        expect(page.get_by_text(advice)).to_be_in_viewport()


def test_special_characters_are_escaped_in_views_and_search(markup_atlas, open_page):
    root = (markup_atlas / "site").as_uri()
    page = open_page(root, "img-src-x-onerror-alert-1/classes.html?class=0")
    expect_heading(page, MARKUP_NAMES[0])
    page.locator("#view a.card").first.click()
    expect(page.locator(".source b").first).to_contain_text(MARKUP_NAMES[0])
    page.goto(f"{root}/img-src-x-onerror-alert-1/photos.html")
    page.locator(".entry a").first.click()
    expect(get_control(page, "Layer")).to_contain_text(MARKUP_NAMES[1])
    expect(run_search(page, "onerror").filter(has_text=MARKUP_NAMES[0]).first).to_be_visible(
        timeout=15_000
    )
    assert page.locator("[onerror]").count() == 0


@pytest.mark.slow
def test_vgg16_site_is_under_150_mb_and_loads_lazily(vgg16_site, open_page, serve_site):
    sizes = [file.stat().st_size for file in vgg16_site.rglob("*") if file.is_file()]
    assert (
        sum(len(layer["top"]["image"]) for layer in read_study(vgg16_site.parent)["layers"]) == 4224
    )
    assert sum(sizes) < 150e6 and len(sizes) < 3000
    for layer in ("block4-conv1", "block5-conv3"):
        page = open_page(serve_site(vgg16_site), f"vgg16/layer-{layer}.html")
        page.wait_for_load_state("networkidle")
        loaded = page.evaluate("performance.getEntries().map(entry => entry.decodedBodySize ?? 0)")
        assert 300_000 < sum(loaded) < 2e6
    page.locator("[data-item='filter 7']").click()
    expect(page.locator(".tile .window")).to_have_count(32)
