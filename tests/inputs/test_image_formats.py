"""Decoded pixels match reference decoders and the values written to the file."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from convatlas.inputs.images.discovery import find_image_files
from convatlas.inputs.images.resizing import ResizeConfig

PNG_SUITE = "0g01 0g02 0g04 0g08 0g16 2c08 2c16 3p01 3p02 3p04 3p08 4a08 4a16 6a08 6a16"
GRAY = np.linspace(0, 4095, 48).astype(np.uint16).reshape(8, 6)
COLOR = np.dstack([GRAY, GRAY // 2, GRAY[::-1]])
# From the EXIF standard: the transform that each orientation applies to the stored pixels.
EXIF_TRANSFORMS = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a, -1),
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: np.rot90,
}


def decode_rgb(path, min_side=10_000):
    return find_image_files(path).decode(0, min_side=min_side).pixels * np.ones(3)


def to_rgb_255(samples, white=255):
    fractions = np.atleast_3d(samples) / white
    return fractions[..., : 3 if fractions.shape[-1] > 2 else 1] * np.full(3, 255)


def test_reads_every_sample_file(shared_data):
    images = find_image_files(shared_data / "formats")
    batch = images.read_batch(range(len(images)), ResizeConfig((16, 16, 3), "crop"))
    assert (len(batch.indices), batch.log.skipped) == (31, {})


@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_samples_match_the_upright_image(shared_data, orientation):
    directory = shared_data / "formats/exif-orientation"
    upright = imagecodecs.jpeg_decode((directory / "Landscape_1.jpg").read_bytes())
    expected = upright.reshape(150, 8, 225, 8, 3).mean((1, 3))
    assert np.abs(decode_rgb(directory / f"Landscape_{orientation}.jpg", 150) - expected).mean() < 2


@pytest.mark.parametrize("orientation", EXIF_TRANSFORMS)
def test_jpeg_applies_exif_orientation(tmp_path, orientation):
    (exif := Image.Exif())[274] = orientation
    Image.fromarray(np.uint8(COLOR >> 4)).save(file := tmp_path / "a.jpg", exif=exif)
    stored = imagecodecs.jpeg_decode(file.read_bytes())
    np.testing.assert_array_equal(decode_rgb(file), EXIF_TRANSFORMS[orientation](stored))


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_decodes_every_png_color_type_and_bit_depth(tmp_path, channels, dtype):
    white = np.iinfo(dtype).max
    samples = np.random.default_rng(0).integers(0, white, (9, 7, channels), dtype)
    imagecodecs.imwrite(tmp_path / "a.png", samples.squeeze())
    assert np.abs(decode_rgb(tmp_path) - to_rgb_255(samples, white)).max() < 0.01


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *((f"a.{suffix}", "RGB") for suffix in ("webp", "avif", "heic", "jp2", "bmp", "ppm")),
        *((f"a.{suffix}", "RGBA") for suffix in ("webp", "tif")),
        *((f"a.{suffix}", "P") for suffix in ("gif", "png", "bmp")),
        *((f"a.{suffix}", "CMYK") for suffix in ("jpg", "tif")),
    ],
)
def test_colors_round_trip_in_every_format(tmp_path, name, mode):
    quadrants = np.uint8([[[255, 0, 0], [0, 204, 0]], [[0, 0, 255], [255, 255, 255]]])
    Image.fromarray(quadrants.repeat(32, 0).repeat(32, 1)).convert(mode).save(tmp_path / name)
    assert np.abs(decode_rgb(tmp_path)[16::32, 16::32] - quadrants).max() <= 4


@pytest.mark.parametrize("variant", PNG_SUITE.split())
def test_png_suite_matches_libpng(shared_data, variant):
    path = shared_data / f"formats/pngsuite/basn{variant}.png"
    samples = imagecodecs.png_decode(path.read_bytes())
    assert np.abs(decode_rgb(path) - to_rgb_255(samples, np.iinfo(samples.dtype).max)).max() < 1.5


@pytest.mark.parametrize("name", ["flower.webp", "transparent.webp", "exif.avif"])
def test_webp_and_avif_match_reference_decoders(shared_data, name):
    path = shared_data / "formats/pillow" / name
    samples = imagecodecs.imread(path)
    assert np.abs(decode_rgb(path) - to_rgb_255(samples)).mean() < 1


def test_gif_palette_decodes_to_rgb(shared_data):
    star = decode_rgb(shared_data / "formats/pillow/star.gif")
    assert star[80, 80] == pytest.approx([255, 236, 170], abs=8)


def test_cmyk_jpeg_is_not_inverted(shared_data):
    pixels = decode_rgb(shared_data / "formats/pillow/pil_sample_cmyk.jpg")
    assert pixels[1, 5] == pytest.approx([255, 0, 0], abs=30)
    assert pixels[90, 50].max() < 20


def test_10_bit_tiff_is_rescaled_to_full_range(shared_data):
    path = shared_data / "formats/pillow/16bit.cropped.tif"
    assert np.abs(decode_rgb(path) - to_rgb_255(tifffile.imread(path), 1023)).max() < 0.51


def test_heic_has_correct_colors_and_orientation(shared_data):
    gradient = decode_rgb(shared_data / "formats/heic/RGB_8__128x128.heif")
    corners = gradient[[0, -1, -1], [0, 0, -1]]
    assert corners == pytest.approx(np.array([[0, 0, 255], [255, 0, 0], [255, 255, 0]]), abs=15)
    dark_mask = decode_rgb(shared_data / "formats/heic/arrow.heic")[::8, ::8].mean(2) < 60
    assert dark_mask.shape == (504, 378)
    # The arrow points up: its head is wider than its tail.
    assert np.ptp(np.nonzero(dark_mask[:252])[1]) > 2 * np.ptp(np.nonzero(dark_mask[330:])[1])


@pytest.mark.parametrize("samples", [GRAY, COLOR], ids=["gray", "color"])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_12_bit_image_is_rescaled_to_full_range(tmp_path, samples, suffix):
    imagecodecs.imwrite(tmp_path / f"a.{suffix}", samples)
    assert find_image_files(tmp_path).pixel_range == (0, 4095)
    assert np.abs(decode_rgb(tmp_path) - to_rgb_255(samples, 4095)).max() < 0.51


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (COLOR, {"byteorder": ">"}, COLOR),
        (GRAY, {"byteorder": ">"}, GRAY),
        (COLOR, {"compression": "lzw"}, COLOR),
        (np.moveaxis(COLOR, -1, 0), {"photometric": "rgb", "planarconfig": "separate"}, COLOR),
        (np.dstack([COLOR, 0 * GRAY]), {"photometric": "rgb", "extrasamples": [0]}, COLOR),
        (GRAY, {"photometric": "miniswhite"}, 4095 - GRAY),
        (np.float32(GRAY / 4095), {}, GRAY),
        (np.float32(GRAY / 4000), {}, GRAY),
        (GRAY.astype(np.int16) - 1024, {}, GRAY),
    ],
)
def test_decodes_high_depth_tiff_layouts(tmp_path, stored, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    assert np.abs(decode_rgb(tmp_path) - to_rgb_255(expected, 4095)).max() < 0.51


@pytest.mark.parametrize("orientation", EXIF_TRANSFORMS)
@pytest.mark.parametrize("samples", [GRAY, COLOR, np.uint8(GRAY >> 4)], ids=["16", "48", "8"])
def test_tiff_applies_exif_orientation(tmp_path, samples, orientation):
    tifffile.imwrite(tmp_path / "a.tif", samples, extratags=[(274, 3, 1, orientation, True)])
    expected = to_rgb_255(EXIF_TRANSFORMS[orientation](samples), samples.max())
    assert np.abs(decode_rgb(tmp_path) - expected).max() < 0.51


@pytest.mark.parametrize("suffix", ["png", "webp", "avif", "heic"])
def test_other_formats_apply_exif_orientation_once(tmp_path, suffix):
    stored = np.zeros((32, 64, 3), np.uint8)
    stored[:16, :16] = 255
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(stored).save(tmp_path / f"a.{suffix}", exif=exif.tobytes(), quality=95)
    assert np.abs(decode_rgb(tmp_path) - EXIF_TRANSFORMS[6](stored)).mean() < 2


def test_pixel_range_is_shared_and_skips_8_bit_images(tmp_path):
    imagecodecs.imwrite(tmp_path / "bright.png", np.full((4, 4), 4000, np.uint16))
    imagecodecs.imwrite(tmp_path / "dim.png", np.full((4, 4, 3), 200, np.uint16))
    imagecodecs.imwrite(tmp_path / "plain.png", np.full((4, 4), 200, np.uint8))
    pixels = find_image_files(tmp_path).read_batch(range(3), ResizeConfig((4, 4, 1))).pixels
    assert pixels[:, 0, 0, 0].round().tolist() == [249, 12, 200]


def test_high_depth_png_with_jpg_extension_is_not_clipped(tmp_path):
    (tmp_path / "a.jpg").write_bytes(imagecodecs.png_encode(GRAY))
    assert np.abs(decode_rgb(tmp_path) - to_rgb_255(GRAY, 4095)).max() < 0.51


def test_large_jpeg_is_downscaled_only_on_request(tmp_path):
    Image.new("L", (6000, 4000), 90).save(tmp_path / "a.jpg")
    images = find_image_files(tmp_path)
    assert images.decode(0, min_side=448).pixels.shape == (500, 750, 1)
    assert images.read_batch([0], ResizeConfig((8, 8, 3))).original_sizes.tolist() == [[4000, 6000]]


@pytest.mark.parametrize("resize", ["stretch", "crop", "pad"])
@pytest.mark.parametrize("image_size", [(200, 500), (500, 200), (300, 300)])
@pytest.mark.parametrize("shape", [(64, 64, 3), (48, 96, 1)])
def test_input_box_maps_marker_to_source_image(resize, image_size, shape):
    row, column = image_size[0] // 2 + 25, image_size[1] // 2 - 40
    pixels = np.zeros(image_size, np.uint8)
    pixels[row - 12 : row + 12, column - 12 : column + 12] = 255
    config = ResizeConfig(shape, resize, "bilinear-antialias", 0.9 if resize == "crop" else 1)
    resized = config.resize_image(pixels[..., None])[..., 0].astype(float)
    centroid = ((np.indices(resized.shape) + 0.5) * resized).sum((1, 2)) / resized.sum()
    corner, extent = config.compute_input_box(image_size)
    expected = (np.divide((row, column), image_size) - corner) / extent * shape[:2]
    assert centroid == pytest.approx(expected, abs=1.1 if resize == "pad" else 0.7)  # pad floors


def test_resize_modes_keep_the_expected_region():
    stripes = np.uint8([[50, 150, 250]]).repeat(30, 0).repeat(30, 1)[..., None]

    def resize_stripes(resize):
        return ResizeConfig((30, 30, 1), resize).resize_image(stripes)[..., 0]

    assert resize_stripes("stretch")[0, [3, 15, 26]].tolist() == [50, 150, 250]
    assert (resize_stripes("crop") == 150).all()
    assert resize_stripes("pad")[[9, 10, 19, 20], 3].tolist() == [0, 50, 50, 0]


@pytest.mark.parametrize(
    "variant", ["baseline", "4:4:4", "progressive", "gray", "CMYK", "exif", "portrait", "truncated"]
)
def test_jpeg_at_input_size_matches_pillow(variant, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)
    image = Image.fromarray(pixels.swapaxes(0, 1) if variant == "portrait" else pixels)
    (exif := Image.Exif())[274] = 3
    options = {
        "4:4:4": {"subsampling": 0},
        "progressive": {"progressive": True},
        "exif": {"exif": exif},
    }
    image = image.convert({"gray": "L", "CMYK": "CMYK"}.get(variant, "RGB"))
    image.save(file := tmp_path / "a.jpg", **options.get(variant, {}))
    upright = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
    expected = [np.asarray(upright.resize((32, 24), Image.Resampling.BILINEAR))]
    if variant == "truncated":
        file.write_bytes(file.read_bytes()[:-200])
        expected = np.empty((0, 24, 32, 3))
    np.testing.assert_array_equal(
        find_image_files(tmp_path)
        .read_batch([0], ResizeConfig((24, 32, 3), "stretch", "bilinear-antialias"))
        .pixels,
        expected,
    )


@pytest.mark.parametrize("planar", ["contig", "separate"])
@pytest.mark.parametrize("band_count", [3, 4])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "float32"])
def test_decodes_multiband_min_is_black_tiff(dtype, band_count, planar, tmp_path):
    white = 255 if dtype == "uint8" else 4095
    samples = (np.dstack([COLOR, GRAY])[..., :band_count] / 4095 * white).round().astype(dtype)
    stored = samples if planar == "contig" else np.moveaxis(samples, -1, 0)
    layout = {"photometric": "minisblack", "planarconfig": planar, "compression": "lzw"}
    tifffile.imwrite(tmp_path / "a.tif", stored, **layout, extratags=[(274, "H", 1, 6)])
    expected = EXIF_TRANSFORMS[6](to_rgb_255(samples, white))
    np.testing.assert_allclose(decode_rgb(tmp_path / "a.tif"), expected, atol=0.01)


def test_multispectral_tiff_is_skipped_with_its_band_count(tmp_path):
    layout = {"photometric": "minisblack", "planarconfig": "contig"}
    tifffile.imwrite(tmp_path / "a.tif", np.ones((8, 6, 13), np.uint16), **layout)
    batch = find_image_files(tmp_path).read_batch([0], ResizeConfig((8, 6, 3)))
    assert batch.log.skipped == {0: "a TIFF of 13 bands, not grey or colour"}
