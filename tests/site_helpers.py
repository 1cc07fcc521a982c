"""Helpers that parse a built site and check its links."""

import json
import re
from functools import cache
from urllib.parse import unquote, urlsplit

from bs4 import BeautifulSoup


def parse_page(page):
    return BeautifulSoup(page.read_bytes(), "html.parser")


def read_article_text(page):
    return " ".join(parse_page(page).article.get_text().split())


def read_view_data(directory, name):
    return json.loads(
        (directory / "data" / f"{name}.js").read_text().partition("(")[2].rstrip(");\n")
    )


def find_broken_links(site):
    """Includes raw HTML, which `mkdocs --strict` ignores. Only <a> may point outside the site."""
    parse_cached, broken = cache(parse_page), []
    pages = [page for page in site.rglob("*.html") if page.name != "404.html"]
    assert pages
    for page in pages:
        for element in parse_cached(page).find_all():
            css_urls = re.findall(r"url\((.*?)\)", element.get("style", ""))
            for link in filter(None, [element.get("href"), element.get("src"), *css_urls]):
                url = urlsplit(link)
                target = (page.parent / unquote(url.path)).resolve() if url.path else page
                if url.netloc:
                    is_valid = element.name == "a"
                else:
                    is_valid = target.is_file() and target.is_relative_to(site)
                    if is_valid and url.fragment:
                        is_valid = parse_cached(target).find(id=url.fragment)
                if not is_valid:
                    broken.append(f"{page.relative_to(site)}: {link}")
    return broken
