import json
import math
import re
import shutil

import pytest

from etude.run.viewer import write_viewer

MARKUP = (
    "</script><script>window.ran = 1</script><img src=missing.png onerror='window.ran = 1'>"
    "<!--<script> &lt; {{data}} {{policy}} \\1 \u2028 é"
)
BROWSER_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def given(text):
    return {"sampled": False, "text": text, "tokens": len(text.split())}


def sampled(*pieces, **fields):
    logprobs = [math.log(0.25)] * len(pieces)
    span = {"sampled": True, "text": "".join(pieces), "tokens": len(pieces)}
    return span | {"pieces": list(pieces), "logprobs": logprobs} | fields


def episode(*agents, **fields):
    return {
        "group": 0,
        "prompt": "What is 6 * 7?",
        "answer": "42",
        "expected": ["42"],
        "reward": 1.0,
        "failure": None,
        "parts": {"correct": 1.0},
        "ending": "done",
        "advantage": 0.5,
        "trained": True,
        "sequences": [{"agent": agent, "spans": spans} for agent, spans in enumerate(agents)],
    } | fields


def ordinary_batches():
    lead = [
        given("Use the tools. " * 50),
        sampled("ask", "(", "6 * 7", ")", weights=[1, 1, 0.5, 1], advantages=[0.5, 0.5, -2, 3]),
        given("tool:\n    42"),
        sampled("It is", "\n", "  42", "<end>", weights=[1, 1, 1, 0]),
    ]
    failed = {"reward": None, "failure": "The tool broke.", "ending": "error", "trained": False}
    training = [
        episode(lead, [given("6 * 7"), sampled("42")]),
        episode(group=1, advantage=0.0, **failed),
        episode([given("Go."), sampled("Zebra")], reward=0.0, advantage=-0.5, ending="tokens"),
    ]
    split = sampled("\ufffd", "\ufffd", text="é", logprobs=[-math.inf, math.nan])
    held_out = episode([given("Go."), split], reward=math.inf, advantage=None, trained=False)
    return [
        {"label": "Iteration 3", "episodes": training},
        {"label": "Held out", "episodes": [held_out]},
    ]


def batches_of(text):
    fields = {"prompt": text, "answer": text, "failure": text, "ending": text}
    spans = [given(text), sampled(text), given(text), sampled("x", text=text)]
    return [
        {"label": text, "episodes": [episode(spans, expected=[text], parts={text: 1}, **fields)]}
    ]


def embedded(path):
    found = re.search(r'type="application/json">(.*?)</script>', path.read_text("utf-8"))
    return json.loads(found[1], parse_constant=pytest.fail)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "episodes.html"


@pytest.mark.parametrize("text", [MARKUP, "\ud800 \x00 \r\n"], ids=["markup", "unprintable"])
def test_any_text_comes_back_unchanged_and_adds_no_markup(path, text):
    write_viewer(path, "", [])
    tags = path.read_bytes().count(b"<")
    write_viewer(path, text, batches_of(text))
    assert embedded(path) == {"format": 1, "title": text, "batches": batches_of(text)}
    assert path.read_bytes().count(b"<") == tags
    assert list(path.parent.iterdir()) == [path]


def test_numbers_that_json_lacks_become_strings(path):
    write_viewer(path, "Run", ordinary_batches())
    [held_out] = embedded(path)["batches"][1]["episodes"]
    assert held_out["reward"] == "Infinity"
    assert held_out["sequences"][0]["spans"][1]["logprobs"] == ["-Infinity", "NaN"]


def test_the_page_refers_to_nothing_outside_itself(path):
    write_viewer(path, "Run", [])
    page = path.read_text("utf-8")
    assert "content=\"default-src 'none';" in page
    assert not re.search(r"https?:|src=|href=|url\(|@import|unsafe-|innerHTML|\{\{", page)


def test_a_failed_write_keeps_the_earlier_page(path):
    write_viewer(path, "Earlier", [])
    with pytest.raises(TypeError):
        write_viewer(path, "Later", [{"label": object(), "episodes": []}])
    assert embedded(path)["title"] == "Earlier"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "These tests need chromium on PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=BROWSER_FLAGS)


@pytest.fixture
def show(browser, path):
    """Open a viewer, which must report no error and request nothing but itself."""
    errors, requests = [], set()

    def show(title, batches, **options):
        write_viewer(path, title, batches)
        page = browser.new_page(offline=True, **options)
        page.on("pageerror", lambda error: errors.append(error.message))
        page.on("console", lambda message: errors.append(message.text))
        page.on("request", lambda request: requests.add(request.url))
        page.goto(path.as_uri())
        return page

    yield show
    for context in browser.contexts:
        context.close()
    assert not errors
    assert requests == {path.as_uri()}


def texts(page, selector):
    return page.locator(selector).all_text_contents()


@pytest.mark.extras
def test_a_browser_shows_turns_and_which_tokens_were_trained(show):
    page = show("Run", ordinary_batches())
    assert [row.split("\n") for row in page.locator("nav button").all_inner_texts()] == [
        ["1", "0.5", "3", "done"],
        ["0", "-0.5", "1", "token limit"],
        ["failed", "0", "0", "error"],
    ]
    assert texts(page, "main h2") == ["Lead agent", "Sub-agent 1"]
    prompt, *rest = page.locator("main pre").all()
    assert not prompt.is_visible()
    shown = ["ask(6 * 7)", "tool:\n    42", "It is\n  42<end>", "6 * 7", "42"]
    assert [block.inner_text() for block in rest] == shown
    assert texts(page, ".turn h3")[1] == "Turn 2: 4 tokens, 3 trained"
    assert "".join(texts(page, "main .trained")) == "ask(6 * 7)It is\n  4242"
    assert texts(page, "main .untrained") == ["<end>"]
    for kind, line in (("trained", "solid"), ("untrained", "dotted")):
        token = page.locator(f"main .{kind}").first
        assert token.evaluate("token => getComputedStyle(token).borderBottomStyle") == line

    page.locator("main .trained").nth(2).hover()
    assert page.inner_text("#tip") == "Trained\nprobability 0.25\nweight 0.5\nadvantage -2"
    page.mouse.move(0, 0)
    for _ in range(4):
        rest[2].press("ArrowRight")
    assert page.inner_text("#tip").startswith("Not trained\nprobability 0.25\nweight 0\n")
    page.locator("nav button").first.press("ArrowDown")
    assert texts(page, ".turn pre") == ["Zebra"]

    page.fill("#filter", "TOOL BROKE")
    assert page.locator("nav button").count() == 1
    assert "The tool broke." in texts(page, "dd")
    page.fill("#filter", "")
    page.select_option("#batch", label="Held out")
    assert texts(page, "main .trained") == []
    assert texts(page, ".turn pre") == ["\ufffd\ufffd", "é"]
    assert texts(page, "nav button span")[0] == "Infinity"
    assert show("Run", []).inner_text("nav") == "No episodes."


@pytest.mark.extras
@pytest.mark.parametrize("without_policy", [False, True])
def test_a_browser_shows_markup_as_text(show, without_policy):
    page = show(MARKUP, batches_of(MARKUP), bypass_csp=without_policy)
    assert page.title() == MARKUP
    assert texts(page, "h1, option") == [MARKUP] * 2
    assert texts(page, "main pre") == [MARKUP, MARKUP, MARKUP, "x", MARKUP]
    assert "<script>window.ran = 1</script>" in page.inner_text("main .trained")
    assert sum(MARKUP in text for text in texts(page, "dd")) == 6
    assert page.inner_text("nav").count("<img src=missing.png onerror=") == 2
    assert page.locator("script").count() == 2
    assert page.locator("img").count() == 0
    assert page.evaluate("window.ran") is None
