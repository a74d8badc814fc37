"""The chat page in Chromium, against a real server. Only failures and unusual replies are made up in the browser."""

import json
import shutil
import socket
from dataclasses import dataclass, field

import pytest
from playwright.sync_api import Page, expect, sync_playwright

from support.processes import eventually
from support.serving import KEY, serving, serving_with

CHROMIUM = shutil.which("chromium")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")]
exhaustive = pytest.mark.exhaustive

ENDLESS = {"regex": "(word ){100000}"}
CODE = 'if a < b:\n    print("<b>é</b>")'
MARKDOWN = f"# Title\n\n**Bold** `x` setup.py\n\n3. three\n\n| a |\n|--:|\n| 1<br>2 |\n\n```python\n{CODE}\n```"
HOSTILE = """<script>document.title = 1</script><script src="URL/script"></script>
<img src="URL/img" onerror="document.title = 1"><svg onload="document.title = 1"><image href="URL/svg"/></svg>
<iframe src="URL/frame"></iframe><link rel="preconnect" href="URL"><meta http-equiv="refresh" content="0;URL/meta">
<style>@import "URL/style";</style><p style="background: url(URL/css)">p</p><base href="URL/"><video poster="URL/v">
<form action="URL/form"><input id="key"><button data-action="retry">Go</button></form>
<math><mtext><table><mglyph><style><!--</style><img title="--&gt;&lt;img src=URL/m onerror=document.title=1&gt;">

![secret](URL/image) ![" onerror="document.title=1](URL/quoted) ![ref][1] ![d](data:image/png;base64,AAAA)
[a](javascript:document.title=1) [b](JaVa&#x53;cript:document.title=1) <javascript:document.title=1>
[c](data:text/html,x) [d](/metrics) [e](URL/link "\\" onmouseover=\\"document.title=1")

[1]: URL/reference

```"><img/src=URL/info>
code
```"""


@dataclass
class Tab:
    page: Page
    sent: list = field(default_factory=list)  # the bodies of its chat requests

    def __post_init__(self):
        page = self.page
        self.box, self.alert = page.get_by_label("Message", exact=True), page.get_by_role("alert")
        self.asked, self.replies = page.locator("article.user"), page.locator("article.assistant")
        self.text, self.note = self.replies.last.locator(".text"), self.replies.last.locator(".note")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def on_request(self, handle):
        def noted(route):
            self.sent.append(route.request.post_data_json)
            handle(route)

        self.page.unroute("**/completions")
        self.page.route("**/completions", noted)

    def steer(self, **more):
        """The server answers, with these fields added to the request."""
        self.on_request(lambda route: route.continue_(post_data=route.request.post_data_json | more))

    def make_up(self, *events, end="data: [DONE]\n\n"):
        body = ": keep-alive\n\n" + "".join(f"data: {json.dumps(each)}\n\n" for each in events) + end
        self.on_request(lambda route: route.fulfill(body=body, content_type="text/event-stream"))

    def send(self, text):
        self.box.fill(text)
        self.box.press("Enter")

    def ask(self, text, reply):
        count = self.replies.count()
        self.steer(choice=[reply])
        self.send(text)
        expect(self.replies.nth(count).get_by_role("button", name="Retry")).to_be_visible()

    def log_in(self, key=KEY):
        self.page.get_by_label("API key").fill(key)
        self.page.get_by_label("API key").press("Enter")

    @property
    def history(self):
        return [(each["role"], each["content"]) for each in self.sent[-1]["messages"]]


def delta(finish_reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish_reason}]}


@pytest.fixture(scope="module")
def server(endless_text_folder):
    with serving(endless_text_folder, "--tp", "1") as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def new_tab(browser, server):
    """Afterwards, no script has failed, and nothing was asked of another host or was blocked by the policy."""
    faults, contexts = [], []

    def opened(key=KEY, script="", url=server.url, **options):
        contexts.append(context := browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options))
        context.add_init_script(script)
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        context.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        tab = Tab(context.new_page())
        tab.page.goto(url)
        if key:
            tab.log_in(key)
            expect(tab.box).to_be_focused()
        return tab

    yield opened
    for context in contexts:
        context.close()
    assert not faults


@pytest.fixture
def tab(new_tab):
    return new_tab()


@pytest.mark.parametrize("has_clipboard", [True, pytest.param(False, marks=exhaustive)], ids=["localhost", "lan"])
def test_markdown_is_rendered_copied_and_kept_through_a_reload(new_tab, has_clipboard):
    hiding = "window.kept = navigator.clipboard;" + "delete Navigator.prototype.clipboard" * (not has_clipboard)
    tab = new_tab(script=hiding)
    tab.ask("<b>**Hi**</b>", MARKDOWN)
    tab.box.fill("a draft")
    tab.page.reload()
    expect(tab.asked).to_have_text("<b>**Hi**</b>")
    expect(tab.box).to_have_value("a draft")
    expect(tab.text.locator("h1, strong, p > code, ol[start='3'], td[align=right]:has(br)")).to_have_text(
        ["Title", "Bold", "x", "three", "12"]
    )
    assert tab.text.locator("a").count() == 0
    for name, copied in [("Copy code", CODE), ("Copy", MARKDOWN)]:
        tab.button(name).click()
        assert tab.page.evaluate("kept.readText()") == copied
    tab.ask("More", "Yes")  # with the key from before the reload
    expect(tab.text).to_have_text("Yes")
    assert tab.history == [("user", "<b>**Hi**</b>"), ("assistant", MARKDOWN), ("user", "More")]


@pytest.mark.parametrize("guard", ["all", *(pytest.param(each, marks=exhaustive) for each in ("parser", "sanitizer"))])
def test_hostile_markdown_runs_nothing_and_loads_nothing(new_tab, guard):
    """Also with only one of the page's three guards."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        tab, hostile = new_tab(bypass_csp=guard != "all"), HOSTILE.replace("URL", url)
        if guard != "all":
            old, new = {
                "parser": ("DOMPurify.sanitize(", "(html => document.createRange().createContextualFragment(html))("),
                "sanitizer": ("{breaks: true,", "{html: true, breaks: true,"),
            }[guard]
            source = tab.page.request.get(tab.page.url + "page/markdown.js").text()
            assert old in source
            changed = {"body": source.replace(old, new), "content_type": "text/javascript"}
            tab.page.route("**/markdown.js", lambda route: route.fulfill(**changed))
            tab.page.reload()
        hostile = "\n\n".join(hostile.split("\n\n")[::-1]) if guard == "sanitizer" else hostile  # its comment is open
        tab.make_up(delta(reasoning=hostile), delta("stop", content=hostile))
        tab.send(hostile)
        expect(tab.button("Retry")).to_be_visible()
        tab.page.reload()
        expect(tab.text).to_contain_text("Image: secret")
        tags = tab.text.locator("*").evaluate_all("all => all.map(each => each.localName)")
        assert set(tags) <= {"p", "br", "a", "figure", "figcaption", "span", "button", "pre", "code", "table"}
        names = tab.text.locator("*").evaluate_all("all => all.flatMap(each => each.getAttributeNames())")
        assert set(names) <= {"href", "target", "rel", "title", "class", "data-action", "aria-label"}
        assert tab.text.locator("[data-action]").all_text_contents() == ["Copy"]
        links = tab.text.locator("a[href]").evaluate_all("all => all.map(each => [each.href, each.rel])")
        assert links and all(href.startswith(url) and rel == "noopener noreferrer" for href, rel in links)
        assert tab.page.title() == "shardwise"
        listener.settimeout(0.3)
        with pytest.raises(TimeoutError):
            listener.accept()


@exhaustive
def test_the_policy_alone_stops_scripts_and_loads(browser, server):
    with socket.create_server(("127.0.0.1", 0)) as listener, browser.new_page() as page:
        page.goto(server.url)
        blocked = page.evaluate(
            """url => new Promise(done => {
                const seen = new Set();
                document.addEventListener("securitypolicyviolation", each => {
                    if (seen.add(each.effectiveDirective).size === 3) done([...seen].sort());
                });
                new Image().src = url;
                fetch(url).catch(() => {});
                try { document.body.innerHTML = "<b>"; } catch {}
            })""",
            f"http://127.0.0.1:{listener.getsockname()[1]}/",
        )
        assert blocked == ["connect-src", "img-src", "require-trusted-types-for"]


@exhaustive
def test_markdown_that_is_costly_to_parse_leaves_the_page_usable(tab):
    costly = "\n\n".join([">" * 5000, "[" * 20_000, "*a **a " * 5000, "- " * 5000, "[a](" * 5000, "End"])
    tab.make_up(delta("stop", content=costly))
    tab.send("Hi")
    expect(tab.button("Retry")).to_be_visible()
    expect(tab.text).to_contain_text("End")


def test_a_double_click_sends_and_escape_stops(tab, server):
    tab.steer(**ENDLESS)
    tab.box.fill("Go")
    tab.button("Send").dblclick()
    expect(tab.replies).to_contain_text("tokens/s")
    expect(tab.box).to_be_focused()
    tab.button("Settings").click()
    expect(tab.page.locator("#ranks li")).to_contain_text(["Rank 0 on cpu"])
    tab.page.keyboard.press("Escape")  # closes only the dialog
    expect(tab.button("Settings")).to_be_focused()
    expect(tab.button("Stop")).to_be_visible()
    assert server.metric("sequences_running") == 1
    tab.page.keyboard.press("Escape")
    expect(tab.note).to_have_text("Stopped.")
    expect(tab.text).to_contain_text("word word")
    expect(tab.button("Settings")).to_be_focused()
    assert eventually(lambda: server.metric("sequences_running") == 0)


@exhaustive
def test_a_stop_before_the_first_token_keeps_the_message_and_the_draft(tab):
    tab.on_request(lambda route: None)
    tab.send("First")
    expect(tab.replies).to_contain_text("Waiting for the model… 1 s")
    tab.box.fill("Second")
    tab.button("Stop").dblclick()
    expect(tab.note).to_have_text("Stopped.")
    expect(tab.asked).to_have_text(["First"])
    expect(tab.box).to_have_value("Second")
    tab.ask("Second", "Both")
    assert tab.history == [("user", "First\n\nSecond")]


@exhaustive
def test_a_reply_goes_on_behind_another_chat_and_survives_a_reload(tab):
    tab.steer(**ENDLESS)
    tab.send("Go")
    expect(tab.text).to_contain_text("word word")
    tab.text.locator("p").evaluate("p => getSelection().setBaseAndExtent(p.firstChild, 0, p.firstChild, 4)")
    shown = tab.text.inner_text()
    expect(tab.text).not_to_have_text(shown)
    assert tab.page.evaluate("String(getSelection())") == "word"
    tab.button("New chat").click()
    expect(tab.button("Send")).to_be_visible()
    tab.button("Chats").click()
    tab.button("Go").click()
    expect(tab.button("Stop")).to_be_visible()
    tab.page.reload()
    expect(tab.text).to_contain_text(shown)
    expect(tab.note).to_be_visible()


@exhaustive
def test_settings_are_sent_and_kept_and_a_cut_reply_says_so(tab):
    tab.button("Settings").click()
    for label, value in [("System prompt", "Be brief"), ("Temperature", "0"), ("Max tokens", "5")]:
        tab.page.get_by_label(label).fill(value)
    tab.button("Done").click()
    for _ in range(2):
        tab.ask("Hi", "a longer reply")
        expect(tab.text).to_have_text("a lon")
        expect(tab.note).to_contain_text("max tokens in Settings")
        assert tab.history == [("system", "Be brief"), ("user", "Hi")]
        assert [tab.sent[-1][name] for name in ("model", "temperature", "max_tokens")] == ["m", 0, 5]
        tab.page.reload()
        tab.button("New chat").click()


@exhaustive
def test_chats_are_listed_shared_between_tabs_and_restored(tab, server):
    tab.ask("One", "1")
    tab.button("New chat").click()
    tab.ask("Two", "2")
    other = Tab(tab.page.context.new_page())
    other.page.goto(server.url)
    expect(other.alert).to_contain_text("needs an API key")  # it was not to be remembered
    tab.ask("Three", "3")
    expect(other.asked).to_have_text(["Two", "Three"])
    other.page.close()
    tab.button("Chats").click()
    expect(tab.page.locator("#chat-list .title")).to_have_text(["Two", "One"])
    tab.button("Delete Two").click()
    expect(tab.asked).to_have_count(0)
    assert "Two" not in tab.page.evaluate("JSON.stringify(localStorage)")
    tab.button("Undo").click()
    tab.steer(choice=["4"])
    tab.button("Retry").click()
    expect(tab.text).to_have_text("4")
    tab.button("Undo").click()
    tab.page.reload()
    expect(tab.replies.locator(".text")).to_have_text(["2", "3"])


@exhaustive
def test_reasoning_is_folded_and_a_broken_reply_says_so(tab):
    tab.make_up(delta(reasoning="Hm <b>"), delta(content="Half"), {"error": {"message": "Rank 1 died."}}, end="")
    tab.send("Hi")
    expect(tab.note).to_have_text("Cut off. Rank 1 died.")
    expect(tab.page.get_by_text("Hm <b>")).to_be_hidden()
    tab.page.get_by_text("Reasoning").click()
    expect(tab.page.get_by_text("Hm <b>")).to_be_visible()
    tab.make_up(delta(content="Half"), end="")
    tab.button("Retry").click()
    expect(tab.note).to_have_text("Cut off. The connection to the server was lost.")
    tab.make_up(delta("length", content="Half"))
    tab.button("Retry").click()
    expect(tab.note).to_contain_text("context is full")


@exhaustive
def test_a_refused_message_can_be_edited_and_is_not_sent_again(tab):
    tab.steer(messages=[{"role": "user", "content": "a" * 1_100_000}])
    tab.send("Long")
    expect(tab.note).to_contain_text("too long for the model")
    tab.ask("Short", "Yes")
    assert tab.history == [("user", "Short")]
    tab.button("Edit my message").click()
    expect(tab.box).to_have_value("Short")
    expect(tab.asked).to_have_text(["Long"])


@exhaustive
def test_a_wrong_key_and_then_the_right_one(new_tab, server):
    tab = new_tab(key=None)
    expect(tab.page.get_by_label("API key")).to_be_focused()
    tab.ask("Hi", "Hello")
    expect(tab.note).to_have_text("Not answered. An API key was needed.")
    tab.log_in("wrong 🔑")
    expect(tab.alert).to_have_text("The server did not accept this API key.")
    tab.page.get_by_label("Remember").check()
    tab.log_in(f" {KEY} ")
    expect(tab.text).to_have_text("Hello")
    expect(tab.alert.or_(tab.note)).to_have_count(0)
    other = Tab(tab.page.context.new_page())
    other.page.goto(server.url)
    expect(other.page.get_by_label("Model")).to_have_value("m")
    other.button("Settings").click()
    other.button("Forget the API key").click()
    expect(other.alert).to_have_text("This server needs an API key.")
    assert KEY not in other.page.evaluate("JSON.stringify([localStorage, sessionStorage])")


@exhaustive
def test_a_server_that_is_down_and_comes_back(tab):
    for fail in (lambda route: route.abort(), lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>")):
        tab.page.route("**/*", fail)
        tab.send("Hi")
        expect(tab.alert).to_have_text("The server cannot be reached. Trying again…")
        expect(tab.note).to_contain_text("Not answered. The server could not be reached")
        tab.page.unroute_all()
        expect(tab.alert).to_be_hidden()
    tab.steer(choice=["Back"])
    tab.button("Retry").click()
    expect(tab.text).to_have_text("Back")


@exhaustive
def test_a_server_that_is_loading_is_waited_for(tab):
    tab.page.route("**/status", lambda route: route.fulfill(json={"is_started": False, "chat_models": []}))
    tab.page.reload()
    expect(tab.alert).to_have_text("The server is loading its models…")
    tab.page.unroute_all()
    expect(tab.page.get_by_label("Model")).to_have_value("m")
    expect(tab.alert).to_be_hidden()


@exhaustive
def test_the_models_that_can_chat_are_offered(new_tab, text_folder, tmp_path):
    first, second, base = (shutil.copytree(text_folder, tmp_path / name) for name in ("first", "second", "base"))
    (base / "chat_template.jinja").unlink()
    with serving_with(base, first, second, "--tp", "1") as several:
        tab = new_tab(url=several.url)
        expect(tab.page.get_by_label("Model").locator("option")).to_have_text(["first", "second"])
        tab.page.get_by_label("Model").select_option(label="second")
        tab.page.reload()
        expect(tab.page.get_by_label("Model")).to_have_value(str(second))
        tab.ask("Hi", "Hello")
        expect(tab.text).to_have_text("Hello")
        assert tab.sent[-1]["model"] == str(second)


@exhaustive
def test_full_storage_is_reported_and_the_chat_goes_on(new_tab):
    tab = new_tab(script="Storage.prototype.setItem = () => { throw new DOMException('', 'QuotaExceededError') }")
    tab.ask("Hi", "Hello")
    expect(tab.text).to_have_text("Hello")
    expect(tab.page.get_by_text("is not being kept")).to_be_visible()


@exhaustive
def test_a_phone_has_one_row_of_header_and_nothing_wider_than_its_screen(new_tab):
    tab = new_tab(viewport={"width": 320, "height": 568}, is_mobile=True, has_touch=True)
    status = {"is_started": True, "chat_models": ["a-long-name" * 8]}
    tab.page.route("**/status", lambda route: route.fulfill(json=status))
    tab.page.reload()
    tab.make_up(delta("stop", content=f"{'w' * 200}\n\n```\n{'w' * 200}\n```\n\n{'|word' * 30}\n{'|-' * 30}"))
    tab.send("x" * 200)
    expect(tab.box).to_have_value("x" * 200 + "\n")
    tab.button("Send").tap()
    expect(tab.text.locator("table")).to_be_visible()
    assert tab.page.locator("header").bounding_box()["height"] < 60
    assert tab.page.locator("html, #log").evaluate_all("all => all.map(each => each.scrollWidth)") == [320, 320]


def test_only_the_pages_own_files_need_no_key(server):
    assert [server.fetch(path, key="")[0] for path in ("/", "/page/main.js", "/page/vendor/purify.es.mjs")] == [200] * 3
    assert [server.fetch(path, key="")[0] for path in ("/status", "/page/../metrics")] == [401] * 2
    assert server.fetch("/page/../app.py")[0] == 404
