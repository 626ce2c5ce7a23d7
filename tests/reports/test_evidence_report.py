"""The report of summaries and their evidence, in headless Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from textsum_cli import UserError
from textsum_cli.metrics.evidence import SourceIndex
from textsum_cli.reports.outputs import check_report_path, write_evidence_report

MARKUP = (
    '</div></script><script>window.ran=1</script><img src=x onerror="window.ran=1"> &amp; {{7*7}}'
)
FILLER = "Nothing else happened here 😀.\n\n" * 150
OPENING, COST = "The mayor opened a bridge.", "The bridge cost $4.5 million to build."
DOCUMENTS = [
    (
        "bridge.txt",
        f"Rain fell all day. {FILLER}{OPENING} {FILLER}{COST}",
        "Rain fell. The mayor opened a bridge that cost $5 billion to build. Cats purr.",
    ),
    (MARKUP, f"Rain fell on {MARKUP} today.", f"Rain fell on {MARKUP} today."),
]


@pytest.fixture
def page(tmp_path):
    executable_path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable_path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    documents = [
        (name, source, [("", SourceIndex(source).collect_evidence(summary))])
        for name, source, summary in DOCUMENTS
    ]
    write_evidence_report(path := tmp_path / "report.html", documents)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable_path)
        page, urls, errors = browser.new_page(offline=True), [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error.message))
        page.goto(path.as_uri())
        yield page
        assert (urls, errors) == ([path.as_uri()], [])


# One test, because starting the browser takes most of its time.
def test_sentences_lead_to_their_evidence_and_document_text_stays_text(page):
    buttons, selected = page.get_by_role("button"), page.locator("mark.selected")
    current, sources = page.locator("[aria-current]"), page.get_by_role("region", name="Source")
    summary_box, source_box = buttons.first.bounding_box(), sources.first.bounding_box()
    assert summary_box["x"] + summary_box["width"] <= source_box["x"]
    assert page.locator("mark.unsupported").all_text_contents() == ["$5 billion"]
    expect(page.get_by_text(OPENING)).not_to_be_in_viewport()

    for expected in OPENING, COST, OPENING:
        buttons.nth(1).click()
        assert selected.all_text_contents() == [OPENING, COST]
        assert current.text_content() == expected
        expect(current).to_be_in_viewport()
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    assert selected.all_text_contents() == ["Rain fell all day."]
    expect(selected).to_be_in_viewport()
    buttons.nth(2).click()
    assert selected.count() == 0

    assert sources.all_text_contents() == [source for _, source, _ in DOCUMENTS]
    assert page.locator("h2").all_text_contents() == ["bridge.txt", MARKUP]
    assert buttons.last.text_content() == DOCUMENTS[1][2]
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    assert page.evaluate("window.ran") is None


def test_a_report_replaces_only_an_earlier_report(tmp_path):
    path = tmp_path / "report.html"
    for name in "first", "second":
        check_report_path(path, [])
        write_evidence_report(path, [(name, "", [])])
        assert f"<h1>{name}</h1>" in path.read_text()
    with pytest.raises(UserError, match="input of this command"):
        check_report_path(path, [path])
    path.write_text("<html>My page</html>")
    with pytest.raises(UserError, match="did not write it"):
        check_report_path(path, [])
