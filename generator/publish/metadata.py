"""Strips camera and editor metadata from the images and markup in the user's notes."""

import base64
import io
import re
from typing import Any
from urllib.request import urlopen
from xml.etree import ElementTree

from bs4 import BeautifulSoup
from bs4.element import PreformattedString
from PIL import ImageOps, ImageSequence

from ..inputs.images.decoding import UnreadableImageError, open_image

NAMESPACES = {
    "": "http://www.w3.org/2000/svg",
    "xlink": "http://www.w3.org/1999/xlink",
    "xhtml": "http://www.w3.org/1999/xhtml",  # of the text in a foreignObject
    "xml": "http://www.w3.org/XML/1998/namespace",
}
# An SVG in an <img> renders none of these. draw.io stores its source in `content`.
UNRENDERED_ELEMENTS = {"metadata", "title", "desc", "script"}
UNRENDERED_ATTRIBUTE = re.compile(r"content|base|data-.*|on.*|aria-.*")
CSS_COMMENT_OR_FILE = re.compile(r"/\*.*?\*/|url\(\s*+(?![\"']?(?:#|data:))[^)]*\)", re.DOTALL)
MEDIA_TYPES = {"svg": "image/svg+xml", "jpg": "image/jpeg", "png": "image/png"}


def strip_image(content: bytes, is_svg: bool) -> tuple[bytes, str]:
    """Returns the image without its metadata, and its file suffix."""
    return (_strip_svg(content), "svg") if is_svg else _encode_pixels(content)


def strip_data_url(url: str) -> str:
    try:
        with urlopen(url) as response:  # a data URL, so nothing is fetched
            is_svg = response.headers.get_content_type() == MEDIA_TYPES["svg"]
            content, suffix = strip_image(response.read(), is_svg)
    except ValueError as error:
        raise UnreadableImageError("corrupt or truncated") from error
    return f"data:{MEDIA_TYPES[suffix]};base64,{base64.b64encode(content).decode()}"


def strip_html(page: BeautifulSoup) -> None:
    """Removes comments, and editors' data from any inline SVG."""
    for comment in page.find_all(string=lambda text: isinstance(text, PreformattedString)):
        comment.extract()
    for element in page.select("svg, svg *"):
        if _get_local_name(element.name) in (None, *UNRENDERED_ELEMENTS):
            element.extract()
        else:
            element.attrs = _strip_attributes(element.attrs)


def _encode_pixels(content: bytes) -> tuple[bytes, str]:
    with open_image(io.BytesIO(content)) as image:
        is_photo = image.format in ("JPEG", "MPO", "HEIF")
        frames = [image] if is_photo else ImageSequence.all_frames(image)
        oriented = [ImageOps.exif_transpose(frame) for frame in frames]
        first, *remaining = (frame.convert("RGB" if is_photo else "RGBA") for frame in oriented)
    for frame in (first, *remaining):
        frame.info = {"duration": frame.info.get("duration", 100)}
    buffer = io.BytesIO()
    if is_photo:
        first.save(buffer, "JPEG", quality=90)
    else:
        first.save(buffer, "PNG", save_all=bool(remaining), append_images=remaining)
    return buffer.getvalue(), "jpg" if is_photo else "png"


def _strip_svg(content: bytes) -> bytes:
    """The parser itself drops comments, processing instructions and the document type."""
    try:
        root = ElementTree.fromstring(content)
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise UnreadableImageError("not well-formed XML") from error
    _strip_element(root)
    for prefix, namespace in NAMESPACES.items():
        ElementTree.register_namespace(prefix, namespace)
    return ElementTree.tostring(root, "utf-8")


def _strip_element(element: ElementTree.Element) -> None:
    element.attrib = _strip_attributes(element.attrib)
    if _get_local_name(element.tag) == "style":
        element.text = CSS_COMMENT_OR_FILE.sub("", element.text or "")
    for child in list(element):
        if _get_local_name(child.tag) in (None, *UNRENDERED_ELEMENTS):
            # Without a tag, only the text that follows the element is written.
            child.tag, child.text, child[:] = None, None, []  # type: ignore[assignment]
        else:
            _strip_element(child)


def _strip_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    stripped = {}
    for key, value in attributes.items():
        name = _get_local_name(key)
        if not name or UNRENDERED_ATTRIBUTE.fullmatch(name):
            continue
        if name not in ("href", "src"):
            stripped[key] = CSS_COMMENT_OR_FILE.sub("", value) if name == "style" else value
        elif value.startswith("data:image/"):
            stripped[key] = strip_data_url(value)
        elif value.startswith(("#", "https://", "http://")):  # any other is a local path
            stripped[key] = value
    return stripped


def _get_local_name(name: str) -> str | None:
    """Parses `{namespace}name`, `prefix:name` or `name`; None if not in `NAMESPACES`."""
    match = re.fullmatch(r"(?:\{(.*)\}|(.*):)?(.*)", name)
    assert match
    namespace, prefix, local_name = match.groups("")
    return local_name if prefix in NAMESPACES and namespace in ("", *NAMESPACES.values()) else None
