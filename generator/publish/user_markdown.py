"""Converts the user's Markdown to HTML."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote, urlsplit

import markdown
from bs4 import BeautifulSoup
from markdown.inlinepatterns import HtmlInlineProcessor
from markdown.preprocessors import Preprocessor
from markupsafe import Markup

from ..errors import AtlasError
from ..files import compute_digest
from ..inputs.images.decoding import UnreadableImageError
from ..settings import resolve_path
from ..text import read_text
from .metadata import strip_data_url, strip_html, strip_image

# Any other "<" is text, as in "the <unk> class" and "x<y and y>z".
INLINE_TAG = (
    r"(</?(?:a|abbr|b|br|code|del|em|i|img|kbd|mark|small|span|strong|sub|sup|u)"
    r"""(?:\s+[\w-]+=(?:"[^"]*"|'[^']*'|[^\s<>]+))*\s*/?>|<!--.*?-->)"""
)
# Code matches too, so that a comment inside it stays.
CODE_OR_COMMENT = re.compile(r"(^(?: {4}|\t)(?! *<!--).*$|(`+).+?\2)|(?s:<!--.*?-->)", re.MULTILINE)


class _CommentRemover(Preprocessor):
    """Markdown would print a comment that starts in one paragraph and ends in another."""

    def run(self, lines: list[str]) -> list[str]:
        return CODE_OR_COMMENT.sub(r"\1", "\n".join(lines)).split("\n")


@dataclass(frozen=True)
class UserMarkdown:
    text: str
    base_directory: Path  # for relative image paths

    def __post_init__(self) -> None:
        _ = self._rendered  # report a missing image before the analysis starts

    @cached_property
    def _rendered(self) -> tuple[str, dict[str, bytes]]:
        parser = markdown.Markdown(extensions=["tables", "fenced_code"])
        parser.inlinePatterns.register(HtmlInlineProcessor(INLINE_TAG, parser), "html", 90)
        parser.preprocessors.register(_CommentRemover(), "comments", 22)  # after fenced code
        page = BeautifulSoup(parser.convert(self.text), "html.parser")
        images: dict[str, bytes] = {}
        try:
            strip_html(page)
        except UnreadableImageError as error:
            raise AtlasError(f"An SVG in your Markdown embeds an image that is {error}.") from error
        for element in page.select("img[src]"):
            element["src"] = self._publish_image(str(element["src"]), images)
        for element in page.select("a[href]"):
            element["href"] = _rewrite_page_link(str(element["href"]))
        return str(page), images

    def _publish_image(self, link: str, images: dict[str, bytes]) -> str:
        """Returns the image's published URL, and adds a local file's content to `images`."""
        url = urlsplit(link)
        try:
            if url.scheme in ("http", "https"):
                return link
            if url.scheme == "data":
                return strip_data_url(link)
            path = (
                Path.from_uri(link) if url.scheme == "file" else self.base_directory / unquote(link)
            )
            if not path.is_file():
                raise UnreadableImageError(f"not in '{self.base_directory}'")
            content, suffix = strip_image(path.read_bytes(), path.suffix.lower() == ".svg")
        except (UnreadableImageError, ValueError) as error:
            raise AtlasError(
                f"Your Markdown references the image '{link[:200]}', which is {error}."
            ) from error
        images[name := f"own-{compute_digest(content)[:12]}.{suffix}"] = content
        return name

    def render_html(self, output_directory: Path) -> Markup:
        """Returns the HTML, and writes its images to `output_directory`."""
        text, images = self._rendered
        for name, content in images.items():
            (output_directory / name).write_bytes(content)
        return Markup(text)


def _rewrite_page_link(link: str) -> str:
    """Rewrites a relative link from .md to .html, as MkDocs does."""
    return re.sub(r"^(?!//)([^:?#]*)\.md(?=$|[?#])", r"\1.html", link)


def read_user_markdown(setting: str, base_directory: Path) -> UserMarkdown:
    """`setting` is either Markdown text or the path of a Markdown file."""
    if re.fullmatch(r".+\.(md|markdown)", setting, re.IGNORECASE):
        path = resolve_path(setting, base_directory)
        return UserMarkdown(read_text(path), path.parent)
    return UserMarkdown(setting, base_directory)
