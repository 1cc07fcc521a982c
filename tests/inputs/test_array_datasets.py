"""Loading .npz archives and CIFAR-10 batches."""

import pickle
import struct
from pathlib import Path

import numpy as np
import pytest

from convatlas.errors import AtlasError
from convatlas.inputs.images.arrays import ArrayImages
from convatlas.inputs.images.loading import load_images
from convatlas.inputs.images.resizing import ResizeConfig
from convatlas.inputs.labels.raw_labels import read_raw_labels

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)
LABELS = [3, 0, 9, 1]
# CIFAR-10's documented layout: 1,024 red values row by row, then green, then blue.
FLAT_PIXELS = np.hstack([PIXELS[..., channel].reshape(4, 1024) for channel in range(3)])


@pytest.fixture
def load_npz(tmp_path):
    def save_and_load(split="test", **arrays):
        np.savez_compressed(tmp_path / "a.npz", **arrays)
        return load_images("a.npz", tmp_path, split)

    return save_and_load


def format_labels(images):
    return [" ".join(labels) for labels in read_raw_labels(images).by_image]


def read_pixels(images, channels=3):
    return images.read_batch(range(len(images)), ResizeConfig((32, 32, channels), "stretch")).pixels


@pytest.mark.parametrize(
    "keys", ["x y", "X Y", "x_test y_test", "x_train y_train", "images labels", "arr_0 arr_1"]
)
def test_npz_accepts_common_key_names(load_npz, keys):
    images = load_npz(**dict(zip(keys.split(), (PIXELS, LABELS), strict=True)))
    assert (read_pixels(images) == PIXELS).all() and images.labels.tolist() == LABELS


def test_npz_selects_requested_split(load_npz):
    arrays = {"x_train": PIXELS[:3], "y_train": LABELS[:3], "x_test": PIXELS[3:]}
    assert load_npz("train", **arrays).labels.tolist() == LABELS[:3]
    assert (len(load_npz(**arrays)), load_npz(**arrays).labels) == (1, None)


@pytest.mark.parametrize(
    ("stored", "expected_range"),
    [
        (PIXELS / 255, (0, 1)),
        (np.float16(PIXELS / 255), (0, 1)),
        (np.float32(PIXELS), (0, 255)),
        (np.float32(PIXELS) + 0.001, (0, 255)),
        (np.int64(PIXELS), (0, 255)),
        (PIXELS.transpose(0, 3, 1, 2), None),
        (np.uint16(PIXELS * (4095 / 255)), (0, 4095)),
        (np.uint16(PIXELS) * 257, (0, 65535)),
        (
            np.dstack([PIXELS.reshape(128, 32, 3), np.full((128, 32), 255)]).reshape(4, 32, 32, 4),
            (0, 255),
        ),
    ],
)
def test_npz_infers_pixel_range_and_layout(load_npz, stored, expected_range):
    images = load_npz(x=stored)
    assert np.abs(read_pixels(images) - PIXELS).max() < 0.1 and images.pixel_range == expected_range


def test_3d_array_is_grayscale_batch_or_one_color_image(load_npz):
    gray = PIXELS[..., :1]
    assert (read_pixels(load_npz(x=gray[..., 0]), 1) == gray).all()
    assert (read_pixels(load_npz(x=gray[..., 0]), 3) == gray).all()
    assert np.array_equal(read_pixels(load_npz(x=PIXELS[0])), PIXELS[:1])


@pytest.mark.parametrize(
    "labels", [np.c_[LABELS], np.r_[LABELS][None], np.float32(LABELS), np.eye(10)[LABELS]]
)
def test_npz_accepts_index_and_one_hot_labels(load_npz, labels):
    assert format_labels(load_npz(x=PIXELS, y=labels)) == list(map(str, LABELS))


def test_npz_accepts_string_and_multi_hot_labels(load_npz):
    for names in (["é", "b", "é", "a"], [name.encode() for name in "ébéa"]):
        images = load_npz(x=PIXELS, y=names)
        assert format_labels(images) == ["é", "b", "é", "a"]
    assert format_labels(load_npz(x=PIXELS, y=[[0, 1], [1, 1], [0, 0], [1, 0]])) == [
        "1",
        "0 1",
        "",
        "0",
    ]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pictures": PIXELS}, "contains pictures; expected the keys x_test/y_test or x/y"),
        ({"x": FLAT_PIXELS}, r"shape \(4, 3072\)"),
        ({"x": PIXELS[:0]}, "shape"),
        ({"x": PIXELS / 127.5 - 1}, "already preprocessed"),
        ({"x": PIXELS * np.nan}, "NaN"),
        ({"x": PIXELS, "y": [1, 2]}, "4 images but 2 labels"),
    ],
)
def test_rejects_invalid_npz_arrays(load_npz, arrays, message):
    with pytest.raises(AtlasError, match=message):
        format_labels(images := load_npz(**arrays)), read_pixels(images)


def test_rejects_images_of_different_shapes():
    with pytest.raises(AtlasError, match="same shape"):
        ArrayImages([PIXELS[0], PIXELS[0, :9]], None, "the images")


def test_rejects_corrupt_npz(load_npz, tmp_path):
    load_npz(x=PIXELS // 64)
    valid = (tmp_path / "a.npz").read_bytes()
    for content in (b"", valid[:999], valid[:60] + b"\xff" * 40 + valid[100:]):
        (tmp_path / "a.npz").write_bytes(content)
        with pytest.raises(AtlasError, match="corrupt"):
            load_images("a.npz", tmp_path)


def make_python2_batch():
    """Build a batch from Python 2 cPickle opcodes: byte strings and NumPy 1 module names."""

    def encode_string(value):
        return b"T" + struct.pack("<I", len(value)) + value

    dtype = b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
    dtype += b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
    array += (
        b"(K\x01K\x04M\x00\x0c\x86" + dtype + b"\x89" + encode_string(FLAT_PIXELS.tobytes()) + b"tb"
    )
    labels = b"](" + b"".join(b"K" + bytes([label]) for label in LABELS) + b"e"
    metadata = encode_string(b"batch_label") + encode_string(b"testing batch 1 of 1")
    return (
        b"\x80\x02}("
        + encode_string(b"data")
        + array
        + encode_string(b"labels")
        + labels
        + metadata
        + b"u."
    )


BINARY_BATCH = np.uint8(np.c_[LABELS, FLAT_PIXELS]).tobytes()
BATCHES = {
    "binary": (".bin", BINARY_BATCH),
    "python 2": ("", make_python2_batch()),
    **{
        f"protocol {protocol} {order}": (
            "",
            pickle.dumps({"data": np.array(FLAT_PIXELS, order=order), "labels": LABELS}, protocol),
        )
        for protocol in (2, 4, 5)
        for order in "CF"
    },
}


@pytest.mark.filterwarnings("ignore")
def test_python2_batch_unpickles_with_numpy():
    assert (pickle.loads(make_python2_batch(), encoding="bytes")[b"data"] == FLAT_PIXELS).all()


@pytest.mark.parametrize("batch_format", BATCHES)
def test_loads_cifar_batch_formats(tmp_path, batch_format):
    suffix, content = BATCHES[batch_format]
    for name in ("test_batch", "data_batch_1", "data_batch_2"):
        (tmp_path / f"{name}{suffix}").write_bytes(content)
    for spec in (".", f"test_batch{suffix}"):
        images = load_images(spec, tmp_path)
        assert (read_pixels(images) == PIXELS).all() and images.is_cifar10
        assert [images.classes[i] for i in images.labels] == [
            "cat",
            "airplane",
            "truck",
            "automobile",
        ]
    assert load_images(".", tmp_path, "train").labels.tolist() == LABELS * 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("test_batch.bin", b""),
        ("test_batch.bin", BINARY_BATCH[:-1]),
        ("test_batch.bin", b"\x63" + BINARY_BATCH[1:]),
        ("test_batch", make_python2_batch()[:999]),
        ("test_batch", pickle.dumps([1, 2])),
        ("test_batch", pickle.dumps({"data": FLAT_PIXELS, "fine_labels": LABELS})),
        ("test_batch", pickle.dumps({"data": FLAT_PIXELS, "labels": LABELS[:3]})),
        ("test_batch", pickle.dumps({"data": FLAT_PIXELS.astype(object), "labels": LABELS})),
    ],
    ids=range(8),
)
def test_rejects_corrupt_cifar_batch(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(AtlasError, match="not a CIFAR-10 batch"):
        load_images(".", tmp_path)


def test_pickled_code_is_not_executed(tmp_path, load_npz):
    class TouchOnUnpickle:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "test_batch").write_bytes(pickle.dumps({"data": TouchOnUnpickle(), "labels": [0]}))
    with pytest.raises(AtlasError, match="only arrays are allowed"):
        load_images("test_batch", tmp_path)
    with pytest.raises(AtlasError, match="pickled objects"):
        load_npz(x=np.array([TouchOnUnpickle()]))
    assert not (tmp_path / "ran").exists()


def test_loads_demo_photos_and_tiles():
    photos, tiles = load_images("demo:photos", Path()), load_images("demo:tiles", Path())
    assert len(read_pixels(photos)) == 5
    assert tiles.array.shape[1:] == (32, 32, 3) and set(tiles.labels) == set(range(8))
