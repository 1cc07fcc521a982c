import functools
import http.server
import threading

import pytest
from helpers import require_program
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="session")
def chromium():
    path = require_program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def open_page(chromium, serve_site):  # depends on serve_site so that servers outlive pages
    """Open a page. Any error, dialog, failed request or external request fails the test."""
    errors, contexts = [], []

    def open_url(root, path, **options):
        contexts.append(chromium.new_context(**options))
        page = contexts[-1].new_page()
        page.set_default_timeout(15_000)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: (errors.append(dialog), dialog.dismiss()))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("response", lambda response: response.status >= 400 and errors.append(response.url))
        # Navigating away aborts pending requests.
        page.on(
            "requestfailed",
            lambda request: "ABORTED" in request.failure or errors.append(request.url),
        )
        page.on(
            "request",
            lambda request: request.url.startswith((root, "data:")) or errors.append(request.url),
        )
        page.goto(f"{root}/{path}")
        return page

    yield open_url
    for context in contexts:
        context.close()
    assert errors == []


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture
def serve_site():
    """Serve a site under a two-level sub-path, like a GitHub Pages project site."""
    servers = []

    def serve(site):
        handler = functools.partial(QuietHandler, directory=site.parent.parent)
        servers.append(server := http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}/{site.parent.name}/{site.name}"

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()
