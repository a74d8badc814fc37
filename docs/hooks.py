"""MkDocs hooks that add the files outside docs/ to the site, so that the same links work there and on a git host."""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
OUTSIDE = [ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *ROOT.glob("examples/*.py")]


def place_in_site(path):
    return path.relative_to(DOCS if path.is_relative_to(DOCS) else ROOT)


def on_files(files, config):
    for path in OUTSIDE:
        files.append(File.generated(config, place_in_site(path).as_posix(), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, page, **_):
    source = Path(page.file.abs_src_path).resolve()

    def moved(link):
        target = (source.parent / link[0]).resolve()
        return os.path.relpath(place_in_site(target), place_in_site(source).parent)

    return re.sub(r"(?<=\]\()[\w./-]+\.(?:md|py|svg)(?=[#)])", moved, markdown)
