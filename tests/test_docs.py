"""Checks that the manual's links, and the pages that other files name, lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = ["benchmarks", "cluster", "docs", "examples", "jobs", "keblm_ray", "tests"]
FILES = sorted(
    file
    for file in [*ROOT.iterdir(), *(file for name in FOLDERS for file in (ROOT / name).rglob("*"))]
    if file.is_file() and "__pycache__" not in file.parts
)
# The Markdown files in the package are templates of model cards, and not pages.
PAGES = [file for file in FILES if file.suffix == ".md" and ROOT / "keblm_ray" not in file.parents]


def prose(page):
    """Returns a page without its code blocks, whose comments would look like headings."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def resolves(target, anchor):
    """Tells whether a file exists, and has a heading to which GitHub gives this anchor."""
    if not target.exists() or not anchor:
        return target.exists()
    headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def broken_links(page):
    links = re.findall(r"\]\((?!\w+:)(([^)#]*)#?([^)]*))\)", prose(page))
    return [
        link
        for link, path, anchor in links
        if not resolves(page.parent / path if path else page, anchor)
    ]


def test_broken_links_are_told_from_sound_ones(tmp_path):
    (tmp_path / "other.md").write_text("## A run's `files`\n\n```sh\n# comment\n```\n")
    sound = ["other.md", "other.md#a-runs-files", "#top", "https://example.org/a#b"]
    broken = ["gone.md", "other.md#top", "other.md#comment", "#a-runs-files"]
    page = tmp_path / "page.md"
    page.write_text("# Top\n" + "\n".join(f"[text]({link})" for link in sound + broken))
    assert broken_links(page) == broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_and_anchors_resolve(page):
    assert broken_links(page) == []


def test_every_page_that_a_file_names_exists():
    named = [
        (str(file.relative_to(ROOT)), path, anchor)
        for file in FILES
        for path, anchor in re.findall(
            r"\b(docs/[\w/-]+\.md)(?:#([\w-]+))?", file.read_text("utf-8", errors="ignore")
        )
    ]
    assert named
    assert [entry for entry in named if not resolves(ROOT / entry[1], entry[2])] == []


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page for page in ROOT.glob("docs/*.md") if f"(docs/{page.name}" not in readme] == []
