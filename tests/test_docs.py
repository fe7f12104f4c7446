"""Every reference to the manual, from a page or from the code, leads somewhere."""

import re
from pathlib import Path

import pytest

REPO = Path(__file__).resolve().parent.parent
PAGES = sorted([*REPO.glob("*.md"), *REPO.glob("docs/*.md")])
SOURCE_FOLDERS = ("slurmft", "csrc", "bench", "examples", "sbatch", "tests")
SOURCE_SUFFIXES = {".py", ".sh", ".toml", ".cpp", ".h", ".cu", ".cuh"}


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    assert [link for link in links(page) if not resolves(link, page)] == []


def test_the_readme_links_to_every_page():
    readme = REPO / "README.md"
    assert set(PAGES) <= {readme, *(REPO / link for link in links(readme))}


def test_pages_that_the_code_names_exist():
    named = [
        (str(file.relative_to(REPO)), link)
        for folder in SOURCE_FOLDERS
        for file in (REPO / folder).rglob("*")
        if file.suffix in SOURCE_SUFFIXES
        for link in re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", file.read_text())
    ]
    assert named
    assert [(file, link) for file, link in named if not resolves(link, REPO / "README.md")] == []
