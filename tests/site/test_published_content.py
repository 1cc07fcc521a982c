"""Names are escaped, metadata and local paths are removed, and the user's Markdown is preserved."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import MARKUP_NAMES, make_colour_images, make_colour_model, read_files, read_study
from PIL import Image
from site_helpers import find_broken_links, parse_page, read_article_text

import convatlas
from convatlas.publish import site as html_site

REPORT_ARGUMENTS = ("report", "model.keras", "images")


@pytest.mark.parametrize("builder", ["ours", "zensical"])
def test_special_characters_are_escaped_exactly_once(builder, markup_atlas, tmp_path):
    site, title = markup_atlas / "site", " ".join(MARKUP_NAMES)
    if builder == "zensical":
        shutil.copytree(markup_atlas, tmp_path / "copy", ignore=shutil.ignore_patterns("site"))
        subprocess.run([sys.executable, "-m", builder, "build"], cwd=tmp_path / "copy", check=True)
        site = tmp_path / "copy" / "site"
    assert find_broken_links(site) == []
    for page in site.rglob("*.html"):
        soup = parse_page(page)
        assert not soup.select("[onerror], .d") and title in soup.title.get_text(), page
        if page.name != "404.html":
            navigation = " ".join(soup.select_one(".md-nav--primary").get_text().split())
            assert all(name in navigation for name in MARKUP_NAMES[:3])
        # A visible entity means that a name was escaped twice.
        assert "&#" not in soup.get_text() and "&lt;" not in soup.get_text(), page
    directory = site / "img-src-x-onerror-alert-1"
    expected = {
        "classes": MARKUP_NAMES[:3],
        "photos": MARKUP_NAMES,
        "about": [*MARKUP_NAMES[:2], MARKUP_NAMES[3]],
        "architecture": MARKUP_NAMES[:2],
    }
    for name, names in (expected | {"looks": MARKUP_NAMES, "learns": MARKUP_NAMES}).items():
        assert [n for n in names if n not in read_article_text(directory / f"{name}.html")] == [], (
            name
        )
    layer = parse_page(directory / "layer-img-src-x-onerror-alert-1.html")
    assert (
        layer.h1.get_text() == MARKUP_NAMES[0]
        and layer.title.get_text() == f"{MARKUP_NAMES[0]} - {title}"
    )
    assert read_study(markup_atlas)["classes"] == MARKUP_NAMES[:3]


def test_output_has_no_exif_or_local_paths(project, cli):
    (exif := Image.Exif())[271] = "SecretCamera"
    exif.get_ifd(0x8825)[2] = (48.0, 51.0, 24.0)
    Image.new("RGB", (700, 500), "red").save("images/red/trip.jpg", exif=exif, comment="Secret")
    Path("images/red/broken.png").write_text("no image")
    Path("names.txt").write_text("blue\ngreen\nred")
    paths = ("--photos", project / "images/red", "--classes", project / "names.txt")
    result = cli("report", project / "model.keras", project / "images", *paths)
    assert "Skipped red/broken.png" in result.err
    assert "red/broken.png: not an image" in read_article_text(Path("atlas/site/model/about.html"))
    for name, content in read_files("atlas").items():
        assert b"Secret" not in content and str(project.parent).encode() not in content, name
        if name.endswith((".jpg", ".png")):
            assert not Image.open(Path("atlas", name)).getexif()


def test_publishes_user_markdown_and_drops_notes_for_other_weights(project, cli):
    Image.new("RGB", (8, 8)).save("my figure.png")
    Path("intro.md").write_text("Our **survey** of {{ colours }}.\n\n![A figure](my%20figure.png)")
    config = 'title = "Ours"\nintroduction = "intro.md"\n[[study]]\nmodel = "model.keras"\n'
    config += 'images = "images"\nnotes = { "second/2" = "Likes *red*." }\n'
    Path("atlas.toml").write_text(config)
    cli("build")
    Path("atlas.toml").write_text(config + f'notes_for = "{read_study()["fingerprint"]}"')
    cli("build")
    assert "Ours Our survey of {{ colours }}." in read_article_text(Path("atlas/site/index.html"))
    assert "Likes red." in read_article_text(Path("atlas/site/model/learns.html"))
    assert find_broken_links(project / "atlas/site") == []
    make_colour_model(seed=1).save("model.keras")
    assert "notes are omitted" in cli("build").err
    assert "Likes" not in read_article_text(Path("atlas/site/model/learns.html"))


def test_notes_keep_text_and_lose_image_metadata(project, cli):
    (exif := Image.Exif()).get_ifd(0x8825)[2] = (48.0, 51.0, 24.0)
    exif[274] = 6
    for name in ("a.jpg", "b.png", "c.webp"):
        Image.new("RGB", (8, 6)).save(name, exif=exif, comment="Secret", xmp=b"<a>Secret</a>")
    Path("notes.md").write_text(
        "Before all.\n\n## first/0\n"
        "the <unk> class and x<y and y>z, a<b and b>c, H<sub>2</sub>O\n\n"
        "```\n## not a heading\n```\n## first/1\n![one](a.jpg) ![two][b] <img src='c.webp'>\n\n"
        "[b]: b.png\n## first/0\nAgain.\n## first filter 0\nAnd again."
    )
    cli(*REPORT_ARGUMENTS, "--notes", "notes.md")
    text = read_article_text(Path("atlas/site/model/learns.html"))
    assert all(part in text for part in ("Before all.", "## not a heading", "Again.", "And again."))
    assert "the <unk> class and x<y and y>z, a<b and b>c, H2O" in text
    image_paths = list(Path("atlas/site/model").glob("own-*"))
    assert len(image_paths) >= 2 and find_broken_links(project / "atlas/site") == []
    for file in image_paths:
        with Image.open(file) as image:
            assert (image.size, dict(image.getexif())) == ((6, 8), {})
        assert b"Secret" not in file.read_bytes()


def test_user_site_omits_cifar_and_explains_partial_mosaics(project, cli):
    cli("report", "model.keras", "images/red/016.png")
    assert not any(
        "CIFAR" in read_article_text(page) for page in Path("atlas/site/model").glob("*.html")
    )
    assert "only 1 image, so no mosaic is full" in read_article_text(
        Path("atlas/site/model/layer-first.html")
    )


def test_report_json_has_stable_keys(tmp_path):
    pixels, labels = make_colour_images()
    convatlas.report(make_colour_model(), pixels, tmp_path, labels=labels)
    report = json.loads((tmp_path / "report.json").read_bytes())
    (study,) = report["studies"]
    assert (report["format"], study["accuracy"], study["skipped"]) == (1, 1, [])
    layer, photo = study["layers"][1], study["photos"][0]
    geometry = [layer[key] for key in ("name", "output", "field", "stride", "offset")]
    assert geometry == ["second", "second", [8, 8], [2, 2], [-3, -3]]
    assert np.shape(layer["top"]["cell"][0]) == (16, 2) and photo["image"] in study["images"]
    assert set(photo["predictions"][0]) == {"index", "label", "probability"}
    assert photo["layer"] == "second" and np.shape(photo["maps"]["gradcam"]) == (8, 8)


def test_warns_near_github_pages_size_limit(project, cli, monkeypatch):
    assert "1 GB" not in cli(*REPORT_ARGUMENTS).err
    size = sum(map(len, read_files("atlas/site").values()))
    monkeypatch.setattr(html_site, "GITHUB_PAGES_MAX_BYTES", size * 1.05)
    assert "1 GB" in cli(*REPORT_ARGUMENTS).err


@pytest.mark.parametrize(
    ("model", "images", "options"),
    [
        ("catdog-sigmoid-h5/cat_dog_model.h5", "samples", "--preprocess 0-1"),
        ("cifar10-keras3/cifar10_model.keras", "samples", "--preprocess 0-1"),
        ("teachable-machine-fruit/keras_model.h5", "samples", "--preprocess -1-1"),
        ("traffic-signs-h5/traffic_classifier.h5", "../../formats", "--preprocess none"),
    ],
)
@pytest.mark.slow
def test_third_party_models_build_a_site(model, images, options, shared_data, tmp_path, cli):
    directory = (shared_data / "models" / model).parent
    classes = ("--classes", directory / "labels.txt", "--out", tmp_path)
    cli("report", shared_data / "models" / model, directory / images, *classes, *options.split())
    assert read_study(tmp_path)["photos"]
    assert all("first page" in entry["reason"] for entry in read_study(tmp_path)["skipped"])
    assert find_broken_links(tmp_path / "site") == []
