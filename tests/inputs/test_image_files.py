"""Image file discovery, and the handling of unreadable files."""

import io
import os
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import read_study
from PIL import Image

from convatlas.errors import AtlasError
from convatlas.files import METADATA_DIRECTORY
from convatlas.inputs.images.loading import load_images
from convatlas.inputs.images.resizing import ResizeConfig


def write_images(root, *names):
    """Each image's grey level is its index in `names`."""
    for level, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), level).save(root / name, "PNG")


def read_gray_levels(images):
    return (
        images.read_batch(range(len(images)), ResizeConfig((2, 2, 1), "stretch"))
        .pixels[:, 0, 0, 0]
        .tolist()
    )


def test_file_names_allow_any_case_accent_or_symbol(tmp_path):
    names = ["#1 & 50%.JPG", "[a] (1).Jpeg", "café/crème brûlée.PNG", "it's.a.WebP", "猫/🐈.TIF"]
    write_images(tmp_path / "set [2]", *names)
    images = load_images("set [2]", tmp_path)
    assert (images.names, read_gray_levels(images), images.title) == (
        names,
        [0, 1, 2, 3, 4],
        "set [2]",
    )


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow only Unicode names")
def test_invalid_unicode_in_file_name_is_replaced(tmp_path):
    write_images(tmp_path, os.fsdecode(b"caf\xe9.png"))
    images = load_images(".", tmp_path)
    assert (images.names, read_gray_levels(images)) == (["caf\ufffd.png"], [0])


@pytest.mark.parametrize("spec", [".", "**/*", "*"])
def test_ignores_hidden_files_non_images_and_build_output(tmp_path, spec):
    ignored = [".DS_Store", "a/._x.jpg", "__MACOSX/a/x.jpg"]
    ignored += [".ipynb_checkpoints/x.png", "atlas/site/x.png", "atlas/site_src/x.png"]
    write_images(tmp_path, "a/x.jpg", "site/x.jpg", f"atlas/{METADATA_DIRECTORY}/files", *ignored)
    for name in ("Thumbs.db", "notes.txt", "README"):
        (tmp_path / name).write_text("no image")
    assert load_images(spec, tmp_path).names == ["a/x.jpg", "site/x.jpg"]


@pytest.mark.parametrize(
    ("spec", "names"),
    [
        ("data/cat/1.png", ["1.png"]),
        ("data/cat/", ["1.png", "2.jpg", "old/3.png"]),
        ("data/*/*.png", ["cat/1.png", "cow/4.png", "dog/5.png"]),
        ("data/cat/**/*.png", ["1.png", "old/3.png"]),
        ("data/[cd]o?", ["cow/4.png", "dog/5.png"]),
        ("data/cat/../dog/*", ["5.png"]),
    ],
)
def test_resolves_directory_file_and_glob(tmp_path, spec, names):
    write_images(
        tmp_path / "data", "cat/1.png", "cat/2.jpg", "cat/old/3.png", "cow/4.png", "dog/5.png"
    )
    assert load_images(spec, tmp_path).names == names
    assert load_images(str(tmp_path / spec), Path("elsewhere")).names == names


@pytest.mark.skipif(sys.platform == "win32", reason="symlinks need a privilege")
def test_follows_symlinks_without_cycles(tmp_path):
    write_images(tmp_path, "far/1.png", "set/2.png")
    (tmp_path / "set/cat").symlink_to(tmp_path / "far")
    (tmp_path / "set/loop").symlink_to(tmp_path / "set")
    assert load_images("set", tmp_path).names == ["2.png", "cat/1.png"]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("missing", "no file or directory"),
        (".", "no images in"),
        ("*.png", "no images in"),
        ("photos.zip", "is an archive. Extract it"),
    ],
)
def test_rejects_path_without_images(tmp_path, spec, message):
    zipfile.ZipFile(tmp_path / "photos.zip", "w").close()
    with pytest.raises(AtlasError, match=message):
        load_images(spec, tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "image_format", ["jpeg", "png", "webp", "avif", "gif", "bmp", "tiff", "heif"]
)
def test_corrupt_files_are_skipped_with_a_reason(tmp_path, image_format):
    rng = np.random.default_rng(0)
    buffer = io.BytesIO()
    Image.fromarray(rng.integers(0, 256, (48, 48, 3), np.uint8)).save(buffer, image_format)
    valid = buffer.getvalue()
    contents = [valid, b"", b"<html>404</html>", valid[:20], valid[: len(valid) // 2]]
    for position in rng.integers(0, 200, 30):
        contents.append(valid[:position] + b"\xfe" + valid[position + 1 :])
    for index, content in enumerate(contents):
        (tmp_path / f"{index:02}.{image_format}").write_bytes(content)
    images = load_images(".", tmp_path)
    batch = images.read_batch(range(len(images)), ResizeConfig((8, 8, 3)))
    indices, pixels, skipped = batch.indices, batch.pixels, batch.log.skipped
    assert indices[0] == 0 and {1, 2, 3, 4} <= set(skipped)
    assert len(pixels) + len(skipped) == len(contents)
    assert skipped[2] == "not an image in a known format"
    assert not any("/" in reason or "\\" in reason for reason in skipped.values())


def test_rejects_file_modified_after_hashing(tmp_path):
    write_images(tmp_path, "a.png", "b.png")
    images = load_images(".", tmp_path)
    assert read_gray_levels(images) == [0, 1]
    write_images(tmp_path, "c.png", "a.png")
    with pytest.raises(AtlasError, match=r"'a\.png' changed"):
        read_gray_levels(images)


def test_every_image_is_read_or_reported_as_skipped(project, cli):
    red = Image.new("RGB", (16, 16), "red")
    for name, image_format in {
        "a.jpe": "JPEG",
        "b.jp2": "JPEG2000",
        "c": "PNG",
        "d.jpg_big": "JPEG",
    }.items():
        red.save(f"images/red/{name}", image_format)
    red.save("images/red/e.tif", save_all=True, append_images=[red])
    Path("images/red/f.dcm").write_bytes(bytes(128) + b"DICM")
    shutil.rmtree("images/green")
    Path("images/green").symlink_to("unmounted")
    cli("report", "model.keras", "images")
    study = read_study()
    assert study["images"][-5:] == ["red/a.jpe", "red/b.jp2", "red/c", "red/d.jpg_big", "red/e.tif"]
    assert (study["classes"], study["accuracy"]) == (["blue", "green", "red"], 1)
    assert {entry["image"]: entry["reason"] for entry in study["skipped"]} == {
        "green": "a broken link",
        "red/e.tif": "only its first page or frame is read",
        "red/f.dcm": "not an image in a known format",
    }


def test_follows_symlink_to_sibling_directory(tmp_path):
    write_images(tmp_path, "set/cat/1.png")
    (tmp_path / "set/kitten").symlink_to("cat")
    assert load_images("set", tmp_path).names == ["cat/1.png", "kitten/1.png"]


def test_prefetched_batches_preserve_order(tmp_path):
    write_images(tmp_path, *(f"{index:02}.png" for index in range(11)))
    (tmp_path / "04.png").write_bytes(b"")
    batches = list(
        load_images(".", tmp_path).iter_batches(range(11), 2, ResizeConfig((80, 80, 3), "stretch"))
    )
    indices, pixels, skipped = zip(
        *((b.indices, b.pixels, b.log.skipped) for b in batches), strict=True
    )
    expected = [0, 1, 2, 3, 5, 6, 7, 8, 9, 10]
    assert (
        np.concatenate(indices).tolist() == np.concatenate(pixels)[:, 0, 0, 0].tolist() == expected
    )
    assert list(skipped[2]) == [4]


def test_digest_depends_on_content_not_directory(tmp_path):
    for directory in "abc":
        write_images(
            tmp_path / directory, *(["1.png", "2.png"] if directory != "c" else ["2.png", "1.png"])
        )
    a, b, c = (load_images(directory, tmp_path).content_digest for directory in "abc")
    assert a == b != c
