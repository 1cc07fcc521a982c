"""A --patches-only site discloses neither whole images nor any file or directory name."""

import io
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import skimage.data
from helpers import make_colour_model, read_files, read_study
from model_reference import open_context
from PIL import Image, ImageEnhance, ImageOps
from site_helpers import find_broken_links, read_article_text

import convatlas
from convatlas.analysis.diagnosis.near_duplicates import group_near_duplicates
from convatlas.analysis.filters.disclosure_limit import (
    DisclosureLedger,
    PatchSource,
    limit_receptive_field,
    select_patches,
)
from convatlas.analysis.filters.patches import Patches
from convatlas.inputs.images.resizing import ResizeConfig
from convatlas.structure.layers import Layer
from convatlas.structure.receptive_field import ReceptiveField
from convatlas.study.disclosure import THUMBNAIL_CONFIG, limit_disclosure
from convatlas.study.scan import get_scan_results


@pytest.mark.slow
def test_site_contains_no_file_names(project, cli):
    shutil.move("images", images := Path("secret set/secret_test"))
    shutil.copytree(images, "secret set/secret_train")
    shutil.copytree(images / "red", images / "secret patient")
    for index, file in enumerate(sorted(images.rglob("*.png"))):
        file.rename(file.with_stem(f"secret{index}"))
    (images / "red/secret.jpg").write_text("no image")
    Path("model.keras").rename("secret.keras")
    Path("secret.py").write_text("def secret(pixels):\n    return pixels")
    Path("secret.txt").write_text("blue\ngreen\nred")
    options = "--classes secret.txt --preprocess secret.py:secret --extras --budget 0.0001"
    for source in ("secret set", images / "red/secret16.png"):
        cli("report", "secret.keras", source, "--patches-only", *options.split())
        files = read_files("atlas/site") | read_files("atlas/site_src")
        assert [name for name, text in files.items() if b"secret" in text or "secret" in name] == []
        assert [name for name, text in files.items() if b'"corner"' in text] == []
        pictures = {Path(name).stem for name in files if "/pictures/" in name}
        assert pictures
        assert all(name.startswith(("first-", "second-", "class-", "kernels")) for name in pictures)
        assert find_broken_links(project / "atlas/site") == []
    assert "next best" in read_article_text(Path("atlas/site/model/layer-first.html"))


@pytest.mark.parametrize("copy_count", [1, 2])
def test_discloses_at_most_a_quarter_of_each_image(copy_count, tmp_path):
    # Every pixel has a unique colour, which identifies the source of each published pixel.
    colours = np.random.default_rng(0).choice(2**24, (100, 32, 32), replace=False)
    pixels = (colours[..., None] >> [16, 8, 0]).astype(np.uint8)
    convatlas.report(
        "cifar10-cnn", np.tile(pixels, (copy_count, 1, 1, 1)), tmp_path, patches_only=True
    )
    published = defaultdict(set)
    for file in (tmp_path / "site/model/pictures").glob("conv*"):
        sheet = np.asarray(Image.open(file)).astype(int) @ [2**16, 2**8, 1]
        published[file.name[:5]] |= set(sheet.ravel().tolist())
    fractions = np.isin(colours, list(set.union(*published.values()))).mean((1, 2))
    assert 0.2 < fractions.max() <= 0.25
    assert all(np.isin(colours, list(layer_colours)).any() for layer_colours in published.values())
    assert len(read_study(tmp_path)["layers"][0]["top"]["image"][0]) == 16


def measure_disclosed_fraction(sources, selections, side=64):
    """Compute by brute force the largest fraction of any image ID that the patches cover."""
    masks = defaultdict(lambda: np.zeros((side, side), bool))
    for source, selection in zip(sources, selections, strict=True):
        size, crop = source.resize_config.shape[:2], source.resize_config.crop_pct
        for layer, patches in zip(source.candidates, selection, strict=True):
            field, is_shown = limit_receptive_field(layer.receptive_field, size), patches.image >= 0
            corners = field.get_patch_corner(patches.cell[is_shown], size)
            for index, corner in zip(patches.image[is_shown], corners, strict=True):
                box = np.clip([corner, corner + field.get_patch_size(size)], 0, size)
                start, end = (side * (1 - crop) / 2 + box * crop * side / size).astype(int)
                masks[source.image_ids[index]][start[0] : end[0], start[1] : end[1]] = True
    return max(mask.mean() for mask in masks.values())


@pytest.mark.parametrize("seed", range(5))
def test_studies_of_any_size_and_crop_share_one_limit(seed):
    rng, sources = np.random.default_rng(seed), []
    for side, crop in ((64, 1), (32, 1), (16, 0.5), (48, 0.75)):
        fields = [ReceptiveField.create(size, 1, -(size // 2)) for size in (3, 7, 40)]
        layers = [Layer("", "", 0, 0, True, 6, (side, side), field, True) for field in fields]
        images, cells = rng.integers(0, 6, (3, 6, 32)), rng.integers(0, side, (3, 6, 32, 2))
        patches = map(Patches, images, images, cells, images, strict=True)
        candidates = dict(zip(layers, patches, strict=True))
        loader = ResizeConfig((side, side, 3), "crop", crop_pct=crop)
        sources.append(PatchSource(candidates, 8, loader, np.arange(6) // 2, np.full((6, 2), 64)))
    selections = select_patches(sources, DisclosureLedger(np.arange(3)))
    assert 0.24 < measure_disclosed_fraction(sources, selections) <= 0.25


def measure_published_colours(site, colours):
    sheets = (np.asarray(Image.open(path)).astype(int) for path in site.rglob("pictures/*-top-*"))
    published = np.concatenate([(sheet @ [2**16, 2**8, 1]).ravel() for sheet in sheets])
    return np.isin(colours, published)


def test_compared_models_share_one_limit(tmp_path):
    colours = np.random.default_rng(0).choice(2**24, (3, 16, 16), replace=False)
    pixels = (colours[..., None] >> [16, 8, 0]).astype(np.uint8)
    models = [make_colour_model(seed=seed) for seed in (0, 1)]
    convatlas.report(models[1], pixels, tmp_path, patches_only=True)  # this fills the cache
    convatlas.compare(*models, pixels, tmp_path, patches_only=True)
    assert 0.2 < measure_published_colours(tmp_path / "site", colours).mean((1, 2)).max() <= 0.25
    assert all(
        measure_published_colours(tmp_path / "site" / s, colours).any() for s in ("old", "new")
    )

    with pytest.raises(convatlas.AtlasError, match="would publish some of the same images"):
        convatlas.compare(*models, pixels, tmp_path, old_patches_only=True)


def test_near_duplicates_share_one_limit():
    # The high 5 bits of each channel are the image's; the low 3 differ between near-duplicates.
    original = np.asarray(Image.fromarray(skimage.data.astronaut()).resize((32, 32))) & 0xF8
    pixels = original | np.random.default_rng(0).integers(0, 8, (30, 32, 32, 3), np.uint8)
    context = open_context("cifar10-cnn", pixels, patches_only=True)
    banks = limit_disclosure({context: get_scan_results(context)})[context].layers
    source = PatchSource(
        {bank.layer: None for bank in banks}, 16, context.pipeline.resize_config, [0] * 30, None
    )
    assert 0.1 < measure_disclosed_fraction([source], [[bank.shown for bank in banks]]) <= 0.25


def test_groups_near_duplicates_by_source_image():
    rng, thumbnails = np.random.default_rng(0), []
    for name in ("astronaut", "coffee", "rocket", "chelsea"):
        original = Image.fromarray(getattr(skimage.data, name)()).resize((96, 96))
        for index in range(60):
            original = ImageOps.mirror(original) if index == 40 else original
            image = ImageEnhance.Brightness(original.resize([rng.integers(48, 128)] * 2))
            quality, content = int(rng.choice([20, 60, 95])), io.BytesIO()
            image.enhance(rng.uniform(0.8, 1.2)).save(content, "JPEG", quality=quality)
            thumbnails.append(THUMBNAIL_CONFIG.resize_image(np.asarray(Image.open(content))))
    groups = group_near_duplicates(np.stack(thumbnails))
    assert groups.tolist() == np.repeat(range(4), 60).tolist()
