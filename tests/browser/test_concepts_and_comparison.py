"""Concepts, searches, and the views of a comparison and a regression."""

import json

import keras
import numpy as np
import pytest
from browsing import expect_heading, find_serious_violations, get_control, take_screenshot
from helpers import make_colour_images, read_study, save_class_directories
from keras import layers
from playwright.sync_api import expect

import convatlas


def build_wide_model(bias=0.0, outputs=3):
    keras.utils.set_random_seed(0)
    body = [
        layers.Conv2D(n, k, s, "same", activation="relu") for n, k, s in ((4, 3, 2), (32, 19, 2))
    ]
    body[1].name = "wide"
    head = [
        layers.GlobalAveragePooling2D(),
        layers.Dense(outputs, "softmax" if outputs > 1 else None),
    ]
    model = keras.Sequential([keras.Input((48, 48, 3)), layers.Rescaling(1 / 255), *body, *head])
    head[1].bias.assign(bias * np.eye(outputs)[-1])
    return model


@pytest.fixture(scope="module")
def comparison_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pair")
    images = save_class_directories(directory / "images", *make_colour_images(30, (48, 48)))
    settings = {
        "old_name": "old",
        "new_name": "new",
        "label_order": "keras",
        "notes": {"wide/5": "A zebra."},
    }
    convatlas.compare(build_wide_model(-9), build_wide_model(9), images, directory, **settings)
    return directory


pytestmark = pytest.mark.xdist_group("pair")


def test_concepts_precede_filters_and_link_to_them(comparison_directory, open_page):
    page = open_page((comparison_directory / "site").as_uri(), "old/layer-wide.html")
    expect(page.locator("#results h2")).to_have_text(["Concepts", "Filters"])
    coherences = [
        float(text.split("coherence ")[1][:4])
        for text in page.locator(".filters .caption").all_inner_texts()
    ]
    assert len(coherences) == 32 and coherences == sorted(coherences, reverse=True)
    assert find_serious_violations(page) == []
    page.locator("[data-item='concept 2']").click()
    page.reload()
    expect_heading(page, "Concept 2")
    page.locator("section:has(h3:text('Top filters')) .card").first.click()
    expect_heading(
        page, f"Filter {read_study(comparison_directory)['layers'][1]['concepts']['filters'][2][0]}"
    )
    page.go_back()
    expect_heading(page, "Concept 2")


def test_layer_search_matches_file_names_and_notes(comparison_directory, open_page):
    study, page = (
        read_study(comparison_directory),
        open_page((comparison_directory / "site").as_uri(), "old/layer-wide.html"),
    )
    top_images = study["layers"][1]["top"]["image"]
    image = next(row[0] for row in top_images if row)
    for query, expected in (
        (study["images"][image], [n for n, row in enumerate(top_images) if image in row]),
        ("zebra", [5]),
    ):
        get_control(page, "Class, file or note").fill(query)
        expect(page.locator(".filters .caption b")).to_have_count(len(expected))
        page.reload()
        expect(page.locator(".filters .caption b")).to_have_count(len(expected))
        assert sorted(map(int, page.locator(".filters .caption b").all_inner_texts())) == expected


def test_patch_has_activation_mask_and_links_to_concept_map(comparison_directory, open_page):
    index = next(
        n
        for n, row in enumerate(read_study(comparison_directory)["layers"][1]["top"]["image"])
        if row
    )
    page = open_page(
        (comparison_directory / "site").as_uri(), f"old/layer-wide.html#filter-{index}"
    )
    page.get_by_label("Dim activations below").check()
    page.reload()
    expect(page.locator(".veil canvas").first).to_be_visible()
    page.get_by_role("link", name="Other activations near here").first.click()
    pins = page.locator(".pin")
    expect(pins).to_have_count(9)
    assert find_serious_violations(page) == []
    pins.last.click()
    page.reload()
    expect(pins.last).to_have_attribute("aria-pressed", "true")
    expect(page.locator("section:has(.pin) .card").first).to_contain_text(
        f"concept {pins.last.inner_text()}"
    )


def test_fixed_images_show_both_models_heatmaps(comparison_directory, open_page):
    (comparison,) = json.loads((comparison_directory / "report.json").read_bytes())["comparisons"]
    page = open_page(
        (comparison_directory / "site").as_uri(), "comparison/index.html?show=fixed#images"
    )
    expect(page.locator("#view figure")).to_have_count(12)
    name = page.locator("#view figcaption").first.inner_text()
    assert read_study(comparison_directory)["images"].index(name) in comparison["fixed"]
    expect(page.locator("#view figure").first.locator("canvas")).to_have_count(2)
    assert find_serious_violations(page) == []
    page.locator("#view .card").nth(1).click()
    expect_heading(page, name)
    page.wait_for_load_state("networkidle")
    assert (
        "/new/" in page.url
        and take_screenshot(page.locator("#view .sprite").first).mean((0, 1)).argmax() == 0
    )


def test_regression_lists_largest_errors_first(tmp_path, open_page):
    labels = np.where(np.arange(24) == 17, 99, 0.5)
    site = convatlas.report(
        build_wide_model(outputs=1),
        make_colour_images(8, (48, 48))[0],
        tmp_path,
        labels=labels,
        name="m",
    ).parent
    page = open_page(site.as_uri(), "m/findings.html")
    expect(page.locator("#view .card").first).to_contain_text("true 99")
    page.get_by_role("link", name="Browse all images by their error").click()
    expect(page.locator(".sheet .card").first).to_contain_text("#17")
