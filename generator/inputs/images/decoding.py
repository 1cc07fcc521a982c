"""Decodes one image file to pixels, applying its EXIF orientation."""

import io
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import pillow_heif
import simplejpeg
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from .bit_depth import PixelRange, drop_alpha, rescale_pixels
from .resizing import ResizeConfig, array_to_pil, pil_to_array

pillow_heif.register_heif_opener()
# `open_image` enforces MAX_PIXELS instead, with a clearer message.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# Pillow's warnings on corrupt metadata omit the file name; corrupt pixel data is reported by name.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")
logging.getLogger("imagecodecs").setLevel(logging.ERROR)
logging.getLogger("tifffile").setLevel(logging.CRITICAL)

# An allowlist stops Pillow from passing a file with a misleading extension to Ghostscript.
ALLOWED_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "HEIF", "PPM", "JPEG2000")
PNG_BIT_DEPTH_OFFSET = 24
SAMPLES_INFO_KEY = "deep_samples"
MAX_BANDS = 4
MAX_PIXELS = 120_000_000
TOO_LARGE_REASON = f"larger than the limit of {MAX_PIXELS // 10**6} megapixels"
# EXIF orientation -> (transpose, row step, column step).
EXIF_TRANSFORMS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


class UnreadableImageError(Exception):
    """The message is published as the skip reason, so it must contain no path."""


@dataclass
class DecodedImage:
    pixels: np.ndarray  # [height, width, 1 or 3], in [0, 255]
    is_exif_transposed: bool = False
    is_multipage: bool = False


@contextmanager
def open_image(file: IO[bytes]) -> Iterator[Image.Image]:
    """Open `file`; errors on opening, or on decoding in the block, raise UnreadableImageError."""
    try:
        image = _open_with_fallback(file)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield image
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(TOO_LARGE_REASON) from error
    except UnidentifiedImageError as error:
        raise UnreadableImageError("not an image in a known format") from error
    except MemoryError, UnreadableImageError:
        raise
    except Exception as error:  # exception types differ by decoder
        raise UnreadableImageError("damaged or cut short") from error


def _open_with_fallback(file: IO[bytes]) -> Image.Image:
    with suppress(UnidentifiedImageError):
        image = Image.open(file, formats=ALLOWED_FORMATS)
        # Pillow reads only the first band of some TIFFs that have three or more.
        band_count = _get_tiff_tags(image).get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
        if band_count < 3 or len(image.getbands()) >= 3:
            return image
    return _open_multiband_tiff(file)


def _open_multiband_tiff(file: IO[bytes]) -> Image.Image:
    """Open TIFFs that Pillow has no mode for: min-is-black bands, and signed or float colour.

    Samples of more than 8 bits are returned in `info[SAMPLES_INFO_KEY]`.
    """
    file.seek(0)
    if file.read(4) not in TiffImagePlugin.PREFIXES:
        raise UnidentifiedImageError
    import tifffile

    with tifffile.TiffFile(file, offset=0) as tiff:
        page = tiff.pages.first
        if page.photometric not in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB):
            raise UnidentifiedImageError
        if page.imagewidth * page.imagelength * page.imagedepth > MAX_PIXELS:
            raise Image.DecompressionBombError
        if page.samplesperpixel > MAX_BANDS:
            raise UnreadableImageError(
                f"a TIFF of {page.samplesperpixel} bands, not grey or colour"
            )
        # Bands are on the first axis (planar) or the last (interleaved); the other has length 1.
        samples = drop_alpha(np.concatenate(page.asarray(squeeze=False)[:, 0], -1))
        is_high_depth = samples.dtype != np.uint8
        image = Image.new("L", samples.shape[1::-1]) if is_high_depth else array_to_pil(samples)
        image.info[SAMPLES_INFO_KEY] = (
            np.nan_to_num(samples, posinf=0, neginf=0) if is_high_depth else None
        )
        image.getexif()[ExifTags.Base.Orientation] = int(page.tags.valueof("Orientation", 1))
        image.is_animated = tiff.pages.is_multipage  # type: ignore[attr-defined]
        return image


def decode_image(
    content: bytes, pixel_range: PixelRange, config: ResizeConfig | None = None, min_side: int = 0
) -> DecodedImage:
    """`config` selects the JPEG decoder's mode; `min_side` > 0 lets it downscale to that side."""
    with open_image(io.BytesIO(content)) as image:
        orientation = _get_orientation(image)
        is_jpeg = image.format in ("JPEG", "MPO")  # an MPO's other frames are previews
        is_multipage = not is_jpeg and getattr(image, "is_animated", False)
        samples = _read_high_depth_samples(image, content)
        if samples is not None:
            pixels = rescale_pixels(samples, *pixel_range)
            if _get_tiff_tags(image).get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0:
                pixels = 255 - pixels  # min-is-white, as in X-rays
        elif is_jpeg and image.mode in ("RGB", "L"):
            pixels = _decode_jpeg(image, content, config, min_side)
        else:
            pixels = pil_to_array(image.convert("L" if image.mode in ("1", "L", "LA") else "RGB"))
        # Reread the tag: a decoder that applies the orientation itself removes it on load.
        if orientation in EXIF_TRANSFORMS and _get_orientation(image) in EXIF_TRANSFORMS:
            transpose, row_step, column_step = EXIF_TRANSFORMS[orientation]
            pixels = (pixels.swapaxes(0, 1) if transpose else pixels)[::row_step, ::column_step]
    return DecodedImage(pixels, orientation in EXIF_TRANSFORMS, is_multipage)


def decode_high_depth_samples(content: bytes) -> np.ndarray | None:
    """Return HWC samples at full bit depth, or None for an image of 8 bits or fewer."""
    with open_image(io.BytesIO(content)) as image:
        return _read_high_depth_samples(image, content)


def _read_high_depth_samples(image: Image.Image, content: bytes) -> np.ndarray | None:
    if SAMPLES_INFO_KEY in image.info and image.format is None:
        return image.info[SAMPLES_INFO_KEY]
    if image.mode.startswith(("I", "F")):
        return np.nan_to_num(pil_to_array(image), posinf=0, neginf=0)
    if image.format == "PNG" and content[PNG_BIT_DEPTH_OFFSET] == 16:
        import imagecodecs

        return imagecodecs.png_decode(content)
    tags = _get_tiff_tags(image)
    if image.mode in ("RGB", "RGBA") and 16 in tags.get(TiffImagePlugin.BITSPERSAMPLE, ()):
        import imagecodecs

        samples = imagecodecs.tiff_decode(content)
        is_planar = tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2
        return np.moveaxis(samples, 0, -1) if is_planar else samples
    return None


def _decode_jpeg(
    image: Image.Image, content: bytes, config: ResizeConfig | None, min_side: int
) -> np.ndarray:
    fast_dct = bool(config and config.use_tensorflow_jpeg)
    color_space = (
        "GRAY" if image.mode == "L" or (config and fast_dct and config.shape[2] == 1) else "RGB"
    )
    with suppress(ValueError):  # Pillow distinguishes recoverable errors from truncation
        return simplejpeg.decode_jpeg(
            content, color_space, fastdct=fast_dct, min_height=min_side, min_width=min_side
        )
    return pil_to_array(image)


def _get_orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _get_tiff_tags(image: Image.Image) -> Mapping[int, Any]:
    return getattr(image, "tag_v2", {})
