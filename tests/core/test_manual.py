"""Every link between the README, the manual and the source leads somewhere."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MARKDOWN = MarkdownIt("commonmark").enable("table")


def links(text):
    """Returns the targets of a page's links and images, except those on other sites."""
    parts = [part for token in MARKDOWN.parse(text) for part in token.children or []]
    targets = [part.attrGet("href") or part.attrGet("src") for part in parts]
    return [target for target in targets if target and not re.match(r"[a-z]+:", target)]


def anchors(text):
    """Returns the anchors that GitHub gives to a page's headings."""
    tokens = MARKDOWN.parse(text)
    titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    broken = []
    for link in links(page.read_text(encoding="utf-8")):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target.read_text(encoding="utf-8"))):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# What's `--new`?\n\n```sh\n# comment\n```\n\n"
        "[a](#whats---new) [b](page.md#comment) ![c](gone.png) [d](https://example.org) `[e](code)`\n"
    )
    assert broken_links(page) == ["page.md#comment", "gone.png"]


def test_pages_that_the_source_names_exist():
    sources = [
        path for package in ("elasticboard", "agent_plugin") for path in (ROOT / package).rglob("*.py")
    ]
    named = {name for path in sources for name in re.findall(r"docs/[\w-]+\.md", path.read_text("utf-8"))}
    assert named
    assert [name for name in sorted(named) if not (ROOT / name).exists()] == []
