"""The manual's samples run, its links lead somewhere and its commands exist."""

import functools
import os
import re
import shlex
from pathlib import Path

import pytest

from zeropp.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def fences(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_samples(samples, folder):
    names = {"__name__": "__main__"}  # a page's samples build on one another
    os.chdir(folder)
    for sample in samples:
        exec(sample, names)


@pytest.mark.parametrize("page", [p for p in PAGES if fences(p, "python")], ids=lambda p: p.name)
def test_samples_run(ranks, page, tmp_path):
    samples = fences(page, "python")
    ranks.run(1, run_samples, samples, tmp_path)
    ranks.stop()  # samples may have patched other libraries


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pages
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pages
def test_files_that_commands_name_exist(page):
    for path in re.findall(r"(?<![\w/])((?:tests|docs|\.ci)/[\w/.-]*\w)", page.read_text()):
        assert (ROOT / path).exists(), path


@pages
def test_commands_parse(page, monkeypatch):
    for block in fences(page, "sh"):
        for line in block.replace("\\\n", " ").splitlines():
            for command in re.findall(r"(?:^|&& )(zeropp [^&]*)", line):
                arguments = shlex.split(command, comments=True)[1:]
                monkeypatch.setattr(f"zeropp.cli.{arguments[0]}.run", lambda args: 0)
                assert main(arguments) == 0


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@functools.cache
def source():
    """All of it, with the strings that span several lines joined."""
    folders = [ROOT / folder for folder in ("zeropp", "op_builder", "csrc")]
    files = [
        file for folder in folders for file in folder.rglob("*") if file.suffix in (".py", ".h")
    ]
    return re.sub(r'"\n *f?"', "", "".join(file.read_text() for file in files))


def test_the_pages_that_messages_and_comments_name_exist():
    named = set(re.findall(r"docs/[\w-]+\.md", source()))
    assert named and [page for page in named if not (ROOT / page).exists()] == []


def test_the_files_and_notes_that_contributors_are_sent_to_exist():
    page = (ROOT / "docs/architecture.md").read_text()
    files = [str(file) for top in ("zeropp", "tests") for file in (ROOT / top).rglob("*.py")]
    named = set(re.findall(r"`([\w/]+\.py)`", page))
    assert [name for name in named if not any(f.endswith(f"/{name}") for f in files)] == []
    assert [note for note in re.findall(r"Note \[.*?\]", page) if note not in source()] == []


def test_the_messages_that_troubleshooting_lists_exist():
    page = (ROOT / "docs/troubleshooting.md").read_text()
    quoted = re.findall(r"`([^`]+)`", "".join(re.findall(r"^\| (`.*?) \|", page, re.MULTILINE)))
    parts = [part.strip() for message in quoted for part in re.split(r"\bN\b|\.\.\.", message)]
    assert parts and [part for part in parts if part not in source()] == []
