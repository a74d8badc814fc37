"""Putting the Trainer's saves in place, in an output_dir that holds other things too."""

import contextlib
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from shardwise.checkpoint.manifest import files_in
from shardwise.checkpoint.source import ADAPTER_CONFIG
from shardwise.distributed.lockstep import on_first_rank
from shardwise.errors import explained
from shardwise.logger import warn

_WORKSHOP = ".shardwise-saving"  # fixed, so that the next save clears up after a killed one
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_ADAPTER = (ADAPTER_CONFIG, "adapter_model.safetensors")


def new_folder(target: Path) -> contextlib.AbstractContextManager[Path]:
    """Yields a path to fill. `target` is then either whole or absent, whenever the ranks are killed."""

    def publish(new: Path) -> None:
        if target.exists():
            target.rename(new.with_name("former"))
        new.rename(target)

    return _staged(target.parent, publish)


def new_model_files(target: Path) -> contextlib.AbstractContextManager[Path]:
    """Yields a path to fill, whose files then join those of `target`."""

    def publish(new: Path) -> None:
        names = files_in(new)
        for name in names:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (new / name).replace(target / name)
        former = [path for path in target.iterdir() if path.name not in names]
        if any(map(_WEIGHTS.fullmatch, names)):
            # from_pretrained would prefer a former model.safetensors to new shards, and would add a former adapter.
            for path in former:
                if _WEIGHTS.fullmatch(path.name) or path.name in _ADAPTER:
                    path.unlink()
        elif any(_WEIGHTS.fullmatch(path.name) for path in former):  # kept, since it may be the adapter's base
            warn(
                f"{target} also holds a whole model, to which from_pretrained would add the new adapter. "
                "If that is not the adapter's base, remove it, or save to another folder."
            )

    return _staged(target, publish)


@contextlib.contextmanager
def _staged(folder: Path, publish: Callable[[Path], None]) -> Iterator[Path]:
    workshop = folder / _WORKSHOP

    def begin() -> None:
        shutil.rmtree(workshop, ignore_errors=True)
        workshop.mkdir(parents=True)

    def finish() -> None:
        publish(workshop / "new")
        shutil.rmtree(workshop)

    with explained(f"Saving to {folder} failed"):
        on_first_rank(begin)
        yield workshop / "new"
        on_first_rank(finish)
