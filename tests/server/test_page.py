import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.processes import eventually
from support.serving import KEY, serving

pytestmark = pytest.mark.slow

CHROMIUM = shutil.which("chromium")
MARKUP = '<img src=x onerror="document.title=1"><b>é</b>'


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")
def test_the_page_streams_stops_and_keeps_text_as_text(endless_text_folder):
    with serving(endless_text_folder) as server, sync_playwright() as playwright:
        page, urls = playwright.chromium.launch(executable_path=CHROMIUM).new_page(), []
        page.on("request", lambda request: urls.append(request.url))
        expect.set_options(timeout=30_000)
        page.goto(server.url)

        def say(text, **more):
            page.unroute_all()
            page.route("**/completions", lambda route: route.continue_(post_data=route.request.post_data_json | more))
            page.get_by_label("Message").fill(text)
            page.get_by_label("Message").press("Enter")

        say("Hi")
        expect(page.get_by_role("alert")).to_contain_text("key")
        page.get_by_label("API key").fill(KEY)
        expect(page.locator("#ranks li")).to_contain_text(["Rank 0 on cpu", "MB of host memory"])
        say(MARKUP, choice=[MARKUP])
        expect(page.locator("#log p")).to_have_text([MARKUP, MARKUP])
        expect(page.get_by_role("button", name="Send")).to_be_visible()
        assert (page.locator("#log p *").count(), page.title()) == (0, "shardwise")
        expect(page.locator("#speed")).to_contain_text("First token")
        say("Go on", regex="(word ){100000}")
        expect(page.locator("#log p").last).to_contain_text("word word")
        expect(page.locator("#speed")).to_contain_text("tokens/s")
        page.get_by_role("button", name="Stop").click()
        assert eventually(lambda: server.metric("sequences_running") == 0)
        expect(page.get_by_role("alert")).to_be_hidden()
        assert all(url.startswith(server.url) for url in urls)
