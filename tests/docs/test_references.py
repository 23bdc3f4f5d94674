"""What the pages link to and name exists."""

import ast
import re
from functools import cache
from itertools import pairwise

from tests.docs.pages import PAGES, ROOT, for_each, inline_tokens, tokens

SOURCE = ROOT / "stream_bandit"
# The changelog may name what has since been removed.
MANUAL = [page for page in PAGES if page.name != "CHANGELOG.md"]


def anchors(page):
    """Return the headings' anchors, as GitHub spells them."""
    headings = [text.content for opening, text in pairwise(tokens(page)) if opening.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    targets = [token.attrs["href"] for token in inline_tokens(page, "link_open")]
    targets += [token.attrs["src"] for token in inline_tokens(page, "image")]
    return targets + re.findall(r'<img src="(.*?)"', page.read_text())


def code_spans(page):
    return [token.content for token in inline_tokens(page, "code_inline")]


@cache
def definitions(path):
    """Return a module's top-level names, and its methods as Class.method."""
    names = set()
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.ClassDef):
            names |= {f"{node.name}.{member.name}" for member in node.body if isinstance(member, ast.FunctionDef)}
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.Assign):
            names |= set(map(ast.unparse, node.targets))
    return names


@for_each(PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    def is_broken(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return not target.exists() or (anchor and anchor not in anchors(target))

    assert [link for link in links(page) if "://" not in link and is_broken(link)] == []


def test_the_readme_lists_every_page():
    pages = {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")}

    assert pages - set(links(ROOT / "README.md")) == set()


@for_each(MANUAL)
def test_named_files_and_folders_exist(page):
    paths = [span for span in code_spans(page) if re.fullmatch(r"\w[\w/]*(/|/\w+\.\w+)|\w+\.py", span)]
    linked = {link.rpartition("/")[2] for link in links(page)}
    bases = ROOT, SOURCE, ROOT / "deploy"

    assert [path for path in paths if path not in linked and not any((base / path).exists() for base in bases)] == []


@for_each(MANUAL)
def test_named_modules_exist(page):
    paths = [ROOT / name.replace(".", "/") for name in re.findall(r"python -m ([\w.]+)", page.read_text())]

    assert [path for path in paths if not (path.with_suffix(".py").exists() or (path / "__main__.py").exists())] == []


def test_the_architecture_page_names_real_classes_and_functions():
    page = ROOT / "docs/architecture.md"
    located = re.findall(r"`([\w.]+)`\s+in\s+`([\w/]+\.py)`", page.read_text())
    named = [span for span in code_spans(page) if re.fullmatch(r"[A-Z][a-z]\w*(\.\w+)?", span)]
    defined = set().union(*map(definitions, SOURCE.rglob("*.py")))

    assert ("Core.decide", "engine/core.py") in located
    assert [(name, path) for name, path in located if name not in definitions(SOURCE / path)] == []
    assert [name for name in named if name not in defined] == []
