"""Putting the Trainer's saves in place, in an output_dir that holds other things too."""

import contextlib
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from shardwise.checkpoint.manifest import files_in
from shardwise.collectives.mesh import Mesh
from shardwise.collectives.together import on_first_rank
from shardwise.errors import explained

_WORKSHOP = ".shardwise-saving"  # fixed, so that the next save clears up after a killed one
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def new_folder(mesh: Mesh, target: Path) -> contextlib.AbstractContextManager[Path]:
    """Yields a path to fill. `target` is then either whole or absent, whenever the ranks are killed."""

    def publish(new: Path) -> None:
        if target.exists():
            target.rename(new.with_name("former"))
        new.rename(target)

    return _staged(mesh, target.parent, publish)


def new_model_files(mesh: Mesh, target: Path) -> contextlib.AbstractContextManager[Path]:
    """Yields a path to fill, whose files then join those of `target`."""

    def publish(new: Path) -> None:
        names = files_in(new)
        for name in names:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (new / name).replace(target / name)
        if any(map(_WEIGHTS.fullmatch, names)):  # a former model.safetensors would be loaded instead of new shards
            for path in target.iterdir():
                if _WEIGHTS.fullmatch(path.name) and path.name not in names:
                    path.unlink()

    return _staged(mesh, target, publish)


@contextlib.contextmanager
def _staged(mesh: Mesh, folder: Path, publish: Callable[[Path], None]) -> Iterator[Path]:
    workshop = folder / _WORKSHOP

    def begin() -> None:
        shutil.rmtree(workshop, ignore_errors=True)
        workshop.mkdir(parents=True)

    def finish() -> None:
        publish(workshop / "new")
        shutil.rmtree(workshop)

    with explained(f"Saving to {folder} failed"):
        on_first_rank(mesh, begin)
        yield workshop / "new"
        on_first_rank(mesh, finish)
