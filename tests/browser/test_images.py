"""The image browser and class table: counts link to their images, and the URL holds the state."""

import re
from collections import Counter

import keras
import numpy as np
import pytest
from browsing import expect_heading, get_control, run_search
from helpers import make_colour_images, make_colour_model, read_study, save_class_directories
from keras import layers
from playwright.sync_api import expect

import convatlas
from convatlas.study import thumbnail_selection

pytestmark = pytest.mark.xdist_group("images")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """300 images, 250 with a thumbnail: 7 blue ones are labelled green, and 4 red ones blue."""
    directory = tmp_path_factory.mktemp("mislabelled")
    pixels, labels = make_colour_images(100)
    labels[10:17], labels[250:254] = 1, 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(thumbnail_selection, "_estimate_capacity", lambda *_: 250)
        convatlas.report(
            make_colour_model(),
            save_class_directories(directory / "set", pixels, labels),
            directory,
        )
    return directory


def open_study_page(open_page, site, path, **options):
    return open_page(
        (site / "site").as_uri(), f"colours/{path}" if path else "index.html", **options
    )


def expect_image_count(page, count):
    expect(page.locator("#results [role=status]")).to_contain_text(re.compile(f"^{count} of"))


@pytest.mark.parametrize("path", ["", "findings.html", "classes.html", "classes.html?class=1"])
def test_count_links_list_that_many_images(path, site, open_page):
    page = open_study_page(open_page, site, path)
    links = page.locator("article a[href*='images.html?']:not(.card):visible")
    expect(links.first).to_be_visible()
    counts = dict(links.evaluate_all("all => all.map(a => [a.href, a.textContent])"))
    numbers = {href: text.split()[0] for href, text in counts.items() if text[0].isdigit()}
    assert len(numbers) >= 2
    for href, number in numbers.items():
        page.goto(href)
        expect_image_count(page, number)


def test_image_browser_filters_sorts_and_restores_scroll(site, open_page):
    per_image, names = (read_study(site)[key] for key in ("per_image", "images"))
    pairs = Counter(zip(per_image["label"], per_image["predicted"], strict=True))
    page = open_study_page(open_page, site, "images.html")
    expect(page.locator("#results .mistake")).to_have_count(11)
    expect(page.get_by_text("250 of the 300 have a thumbnail")).to_be_visible()
    get_control(page, "Label").select_option(label="green")
    expect_image_count(page, 107)
    get_control(page, "Outcome").select_option("right")
    get_control(page, "Sort by").select_option("least confident")
    page.get_by_label("Heat maps").check()
    expect_image_count(page, pairs[1, 1])
    page.get_by_role("link", name="Next →").click()
    page.reload()
    ranked = sorted(range(300), key=per_image["probability"].__getitem__)
    green = [n for n in ranked if per_image["label"][n] == per_image["predicted"][n] == 1]
    expect(page.locator("#results small")).to_have_text([names[n] for n in green[60:]])
    expect(page.locator("#results canvas").first).to_be_visible()

    (last := page.locator("#results .card").last).scroll_into_view_if_needed()
    scroll_y = page.evaluate("scrollY")
    last.click()
    expect_heading(page, names[green[-1]])
    assert page.title().startswith(names[green[-1]])
    page.keyboard.press("Escape")
    expect(last).to_be_focused()
    expect(last).to_be_in_viewport()
    page.go_back()
    page.go_back()
    page.wait_for_function(f"Math.abs(scrollY - {scroll_y}) < 5")
    expect(get_control(page, "Sort by")).to_have_value("least confident")


def test_search_opens_image_detail_view(site, open_page):
    page = open_study_page(open_page, site, "")
    run_search(page, "green/012.png").and_(page.locator(".found")).click()
    expect_heading(page, "green/012.png")
    expect(page.locator("#view .mistake").first).to_have_text("The label is green.")
    for caption in ("For the prediction, blue", "For the label, green"):
        expect(page.locator("figure", has_text=caption).locator("canvas")).to_be_visible()
    expect(page.get_by_role("heading", name="Why blue?")).to_be_visible()
    neighbours = page.locator("section", has_text="Nearest neighbours").locator(".caption")
    expect(neighbours).to_have_text([re.compile("^blue")] * 6)

    page.goto(page.url.split("?")[0] + "?page=5")
    page.locator(".card", has_text="no thumbnail").first.click()
    expect(page.get_by_text("this image has no thumbnail")).to_be_visible()
    expect(page.locator("#view .bars li")).to_have_count(3)


@pytest.mark.parametrize(
    "path", ["images.html?image=gone.png", "images.html#photo-2", "layer-first.html#filter-5"]
)
def test_unknown_url_shows_warning(path, site, open_page):
    page = open_study_page(open_page, site, path)
    expect(page.locator("#view")).to_contain_text("may be from another build")
    expect(page.locator("#results .card").first).to_be_visible()


def test_class_table_paginates_1000_classes(tmp_path, open_page):
    model_layers = [
        layers.Conv2D(2, 1),
        layers.GlobalAveragePooling2D(),
        layers.Dense(1000, "softmax"),
    ]
    model = keras.Sequential([keras.Input((6, 6, 3)), *model_layers], name="colours")
    model.layers[-1].bias.assign(1e4 * (np.arange(1000) == 999))
    pixels = np.random.default_rng(0).integers(0, 256, (500, 6, 6, 3), np.uint8)
    settings = {"labels": np.arange(500), "preprocess": "none", "label_order": "from-0"}
    convatlas.report(model, pixels, tmp_path, **settings)
    page = open_study_page(open_page, tmp_path, "classes.html")
    expect(page.locator("#results tr")).to_have_count(51)
    for _ in range(2):
        page.get_by_role("link", name="Predictions", exact=True).click()
    page.locator("#results td a").first.click()
    expect_heading(page, "class 999")
    expect(page.locator("#view")).to_contain_text("It predicts this class for 500 images")
    expect(page.locator("#view .bars li")).to_have_count(5)
    page.get_by_role("button", name="Show all").click()
    expect(page.locator("#view .bars li")).to_have_count(500)
    page.keyboard.press("Escape")
    get_control(page, "Name").fill("class 49")
    expect(page.locator("#results tr")).to_have_count(16)
