"""The project's Markdown pages, parsed."""

from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("schemas/**/*.md")])


def for_each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def inline_tokens(page, kind):
    return [child for token in tokens(page) for child in token.children or () if child.type == kind]


def code_blocks(page, language):
    return [token.content for token in tokens(page) if token.type == "fence" and token.info == language]
