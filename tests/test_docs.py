"""Check that relative links and anchors in the Markdown files resolve, and that every page is indexed."""

import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from docs.generate_reference import PAGE_RENDERERS, REFERENCE_DIRECTORY

ROOT = Path(__file__).resolve().parents[1]
DOCS_INDEX = ROOT / "docs" / "README.md"
DOCS_PAGES = sorted((ROOT / "docs").rglob("*.md"))
MARKDOWN_FILES = [*sorted(ROOT.glob("*.md")), *DOCS_PAGES]
URL_ATTRIBUTES = {"link_open": "href", "image": "src"}


def parse_markdown(path):
    return MarkdownIt().enable("table").parse(path.read_text("utf-8"))


def list_anchors(path):
    """Return the heading anchors that GitHub generates for the Markdown file at `path`."""
    tokens = parse_markdown(path)
    slug_counts, anchors = Counter(), set()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            heading = "".join(child.content for child in tokens[index + 1].children)
            slug = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
            anchors.add(f"{slug}-{slug_counts[slug]}" if slug_counts[slug] else slug)
            slug_counts[slug] += 1
    return anchors


def iter_relative_links(path):
    """Yield the URL, target path and anchor of each relative link and image in the file at `path`."""
    for token in parse_markdown(path):
        for child in token.children or []:
            if child.type in URL_ATTRIBUTES:
                url = child.attrs[URL_ATTRIBUTES[child.type]]
                parts = urlsplit(url)
                if not parts.scheme and not parts.netloc:
                    target = (path.parent / unquote(parts.path)).resolve() if parts.path else path
                    yield url, target, unquote(parts.fragment)


def find_broken_links(path):
    """Return the relative URLs in the file at `path` whose target file or Markdown anchor does not exist."""
    return [
        url
        for url, target, anchor in iter_relative_links(path)
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in list_anchors(target))
    ]


@pytest.mark.parametrize("path", MARKDOWN_FILES, ids=lambda path: path.relative_to(ROOT).as_posix())
def test_relative_links_resolve(path):
    assert find_broken_links(path) == []


def test_index_links_to_every_page():
    indexed_pages = {target for _, target, _ in iter_relative_links(DOCS_INDEX)}
    assert set(DOCS_PAGES) - indexed_pages == {DOCS_INDEX}


def test_missing_files_and_anchors_are_reported(tmp_path):
    (tmp_path / "target.md").write_text("# A/B tests: `check`\n## Limits\n## Limits\n```\n# comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Title\n"
        "[valid](#title) [valid](target.md#ab-tests-check) [valid](target.md#limits-1)\n"
        "[external](https://example.com/missing.md) `[code](missing.md)`\n\n"
        "| Link |\n|---|\n| [broken](missing.md) |\n\n"
        "![broken](missing.png) [broken](#limits) [broken](target.md#comment)\n"
    )
    assert find_broken_links(page) == ["missing.md", "missing.png", "#limits", "target.md#comment"]


@pytest.mark.parametrize("file_name", PAGE_RENDERERS)
def test_generated_reference_is_current(file_name):
    committed = (REFERENCE_DIRECTORY / file_name).read_text("utf-8")
    assert committed == PAGE_RENDERERS[file_name](), "The reference is stale: run `make docs`."
