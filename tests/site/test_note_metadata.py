"""Comments and metadata in notes and their images are stripped before publishing."""

import base64
import io
from xml.etree import ElementTree

import pytest
from helpers import read_files
from PIL import Image

from convatlas import AtlasError
from convatlas.publish.user_markdown import UserMarkdown


def create_data_url():
    (exif := Image.Exif())[271] = "SecretCamera"
    Image.new("RGB", (8, 6), "red").save(content := io.BytesIO(), "JPEG", exif=exif)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"


def decode_data_url(url):
    return base64.b64decode(url.partition(",")[2])


SVG = f"""<?xml version="1.0"?><!-- Created by Secret -->
<!DOCTYPE svg [<!ENTITY fill "teal">]>
<svg xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink"
  xmlns:inkscape="http://www.inkscape.org/namespaces/inkscape" xmlns:dc="urn:Secret"
  viewBox="0 0 9 9" inkscape:export-filename="/home/Secret/a.png" content="Secret" data-a="Secret">
<?editor Secret?><metadata><dc:creator>Secret</dc:creator></metadata><script>Secret</script>
<inkscape:page label="Secret"/><desc>Secret</desc>
<style>/* Secret */ @font-face {{ src: url("/home/Secret/a.ttf") }} g {{ fill: url(#a) }}</style>
<rect id="a" width="4" fill="&fill;"/><use xlink:href="#a"/>
<text xml:space="preserve">one <title>Secret</title>two</text>
<image xlink:href="file:///home/Secret/b.png"/><image href="{create_data_url()}"/>
</svg>"""


def test_svg_keeps_graphics_and_loses_metadata(project, cli):
    (project / "figure.svg").write_text(SVG)
    (project / "notes.md").write_text(
        "## first/0 <!-- Secret -->\n![A figure](figure.svg)\n\n"
        "<!--\n## first/1\nA Secret draft.\n-->\n"
    )
    cli("report", "model.keras", "images", "--notes", "notes.md")
    assert [name for name, content in read_files("atlas").items() if b"Secret" in content] == []
    (path,) = (project / "atlas/site/model").glob("own-*.svg")
    root = ElementTree.parse(path).getroot()
    assert (root.tag, root.attrib) == ("{http://www.w3.org/2000/svg}svg", {"viewBox": "0 0 9 9"})
    style, rect, use, text, _, image = root
    assert "fill: url(#a)" in style.text and rect.get("fill") == "teal"
    assert (list(use.attrib.values()), text.text) == (["#a"], "one two")
    content = decode_data_url(image.get("href"))
    assert b"Secret" not in content and Image.open(io.BytesIO(content)).size == (8, 6)


@pytest.mark.parametrize(
    "text",
    [
        "a <!-- Secret --> b",
        "a <!-- a\n\nSecret\n\n--> b",
        "<div>a <!-- Secret --> b</div>",
        "- a\n\n    <!-- Secret -->\n\n    text <!-- Secret --> b",
        '<div>a <svg sodipodi:docname="Secret"><metadata>Secret</metadata></svg> b</div>',
    ],
)
def test_strips_comments_and_inline_svg_metadata(text, tmp_path):
    html = UserMarkdown(text, tmp_path).render_html(tmp_path)
    assert "Secret" not in html and html.striptags().replace("text ", "") == "a b"


@pytest.mark.parametrize("text", ["`<!-- x -->`", "```\n<!-- x -->\n```", "    a <!-- x -->"])
def test_keeps_comments_inside_code(text, tmp_path):
    assert "&lt;!-- x --&gt;" in UserMarkdown(text, tmp_path).render_html(tmp_path)


def test_strips_metadata_from_data_and_file_urls(tmp_path):
    url = create_data_url()
    (path := tmp_path / "Secret.jpg").write_bytes(decode_data_url(url))
    html = UserMarkdown(f"![]({url}) ![]({path.as_uri()})", tmp_path).render_html(tmp_path)
    (published,) = tmp_path.glob("own-*")
    assert "Secret" not in html and b"Secret" not in published.read_bytes()
    assert base64.b64encode(published.read_bytes()).decode() in html


def test_malformed_svg_error_names_file(tmp_path):
    (tmp_path / "a.svg").write_text("<svg")
    with pytest.raises(AtlasError, match=r"'a\.svg', which is not well-formed XML"):
        UserMarkdown("![](a.svg)", tmp_path)
