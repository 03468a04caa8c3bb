"""What `make docs` cannot check: links from outside the manual, and its agreement with the code."""

import ast
import re

import pytest

import nbcluster
from tests.support import ROOT

DOCS = ROOT / "docs"
OUTSIDE = [
    *ROOT.glob("*.md"),
    ROOT / "demo_notebooks" / "README.md",
    *ROOT.glob("demo_notebooks/[!.]*.ipynb"),
    *ROOT.glob("demo_notebooks/[!.]*/*.ipynb"),
]


def anchors(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    headings = re.findall(r"(?m)^#+ (.+)", prose)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted(OUTSIDE), ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    pages = [ROOT / "demo_notebooks" / "README.md", *DOCS.glob("*/*.md")]
    assert [page for page in pages if f"({page.relative_to(ROOT)})" not in readme] == []


def test_the_api_reference_has_the_public_names():
    page = (DOCS / "reference" / "python.md").read_text()
    assert sorted(re.findall(r"(?m)^::: nbcluster\.(.+)", page)) == sorted(nbcluster.__all__)


def test_troubleshooting_quotes_real_messages():
    source = "\n".join(
        node.value
        for module in ROOT.glob("nbcluster/**/*.py")
        for node in ast.walk(ast.parse(module.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    quotes = re.findall(r'(?m)^\| "(.+?)" \|', (DOCS / "guides" / "troubleshooting.md").read_text())
    assert quotes
    assert [quote for quote in quotes if quote not in source] == []
