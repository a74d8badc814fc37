"""The docs' examples run as written, the files that they name exist, and the generated pages are current.

A code block runs if it is marked `python` or `bash`. Blocks marked `py`, `sh` or `console` are only shown.
"""

import re
import runpy
import shlex
import subprocess
from pathlib import Path

import pytest

from support.forking.client import PYTHON, SHARDWISE

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
# An example that several pages show runs once. A `text` block right after a command is its standard output.
EXAMPLES = {
    example: f"{page.stem}-{example[0]}"
    for page in PAGES
    for example in re.findall(r"```(python|bash)\n(.*?)```(?:\n\n```text\n(.*?)```)?", page.read_text(), re.DOTALL)
}
CASES = [pytest.param(*each, marks=[pytest.mark.long] * bool(re.search("train|tune", each[1]))) for each in EXAMPLES]


@pytest.mark.slow
@pytest.mark.parametrize(("language", "code", "shown"), CASES, ids=EXAMPLES.values())
@pytest.mark.sweep("^(README|quickstart)-")
def test_example(language, code, shown, tmp_path):
    shell = ["bash", "-eo", "pipefail", "-c", f'shardwise() {{ {shlex.join(SHARDWISE)} "$@"; }}\n{code}']
    command = [*PYTHON, "-c", code] if language == "python" else shell
    words = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=600).split()
    assert words
    if shown:
        assert words[0] == shown.split()[0]  # in 16 bits, another processor may go on differently


def test_the_generated_pages_are_current():
    pages = runpy.run_path(str(ROOT / "docs/generate_reference.py"))["pages"]()
    for path, text in pages.items():
        assert path.read_text() == text, "Run `.venv/bin/python docs/generate_reference.py`."


def named_paths(page):
    """Those in backticks that end in a slash or in the extension of a source file."""
    return re.findall(r"`([\w.-]+(?:/[\w.-]+)*(?:/|\.(?:py|cpp|h|sh|md)))`", page.read_text())


def test_the_paths_that_the_docs_name_exist():
    """A path starts at the repository or at the package. Only the pages for contributors name folders of the source."""
    for_contributors = [ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/internals/*.md")]
    named = [
        (page, path) for page in PAGES for path in named_paths(page) if page in for_contributors or path[-1] != "/"
    ]
    assert len(named) > 5
    starts = [ROOT, ROOT / "src/shardwise"]
    assert [(page.name, path) for page, path in named if not any((start / path).exists() for start in starts)] == []


def test_the_links_lead_to_files():
    links = [(page, link) for page in PAGES for link in re.findall(r'(?:\]\(|src=")([\w./-]+)[#)"]', page.read_text())]
    assert len(links) > 100
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_the_pages_that_the_source_names_exist():
    files = [path for folder in ("src", "tests", "benchmarks") for path in ROOT.glob(f"{folder}/**/*.py")]
    named = [(path, page) for path in files for page in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text())]
    assert named
    assert [(path.name, page) for path, page in named if not (ROOT / page).exists()] == []
