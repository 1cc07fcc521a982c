"""Firefox on file:// URLs, through WebDriver: Playwright supports only its own Firefox build."""

import json
import re
import subprocess
import time
from http.client import HTTPConnection

import pytest
from helpers import require_program


@pytest.fixture
def firefox():
    """Yield a function that sends a WebDriver command to a new session and returns its value."""
    arguments = ["-headless", "--width=1300", "--height=900"]
    options = {"binary": require_program("firefox-esr", "firefox"), "args": arguments}
    command = [require_program("geckodriver"), "--port=0", "--websocket-port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as driver:
        address = re.search(r"Listening on (\S+)", driver.stdout.readline())[1]

        def send_command(path, method="POST", **body):
            connection = HTTPConnection(address, timeout=60)
            connection.request(method, f"/session{path}", json.dumps(body))
            with connection.getresponse() as response:
                value = json.load(response)["value"]
            assert response.status == 200, value
            return value

        try:
            capabilities = {"moz:firefoxOptions": options, "timeouts": {"implicit": 20_000}}
            session = send_command("", capabilities={"alwaysMatch": capabilities})["sessionId"]
            yield lambda path, **body: send_command(f"/{session}/{path}", **body)
            send_command(f"/{session}", "DELETE")
        finally:
            driver.terminate()


def test_search_links_and_back_navigation_work(firefox, demo):
    def find_element(xpath):
        (key,) = firefox("element", using="xpath", value=xpath).values()
        return f"element/{key}"

    def click(xpath):
        time.sleep(0.5)  # wait for the search result's transition
        firefox(f"{find_element(xpath)}/click")

    firefox("url", url=(demo.site / "index.html").as_uri())
    click(box := "//input[@name='query']")
    firefox(f"{find_element(box)}/value", text="conv4")
    click("//a[contains(@class, 'md-search-result__link')][contains(@href, 'layer-conv4.html')]")
    click("//a[@data-item='filter 3']")
    click("//section[h3='Excited by']//a")
    assert find_element("//h1[.='conv3']") and find_element("//*[@id='view']//h2")
    firefox("back")
    assert find_element("//h1[.='conv4']") and find_element("//*[@id='view']//h2[.='Filter 3']")
