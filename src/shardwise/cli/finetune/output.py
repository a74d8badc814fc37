"""The output folder, and what it says of the run that it holds."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from shardwise.checkpoint.atomic_folder import clear_up_after_kill, try_lock
from shardwise.checkpoint.manifest import MANIFEST, write_manifest
from shardwise.checkpoint.source import ADAPTER_CONFIG
from shardwise.cli.finetune.record import from_version_1
from shardwise.errors import InvalidArgument, explained, file_errors
from shardwise.logger import warn

_RECORD = "finetune.json"
_CONFIGS = ("config.json", ADAPTER_CONFIG)  # moved in last, so a folder with either is complete
_FORMAT_VERSION = 2


class Best(NamedTuple):
    """The evaluation with the lowest loss so far."""

    step: int
    loss: float


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.logs, self.checkpoint = path, path / "logs", path / "checkpoint"
        self._best, self._scratch = path / "best", path / ".unfinished"
        self.tokens, self.eval_tokens = self._scratch / "tokens", self._scratch / "eval_tokens"
        self.reference = self._scratch / "reference"  # what DPO needs of the starting model
        # A save replaces its whole folder, which would take the checkpoint away. So the result is moved in afterwards.
        self.saved, self._moving = self._scratch / "saved", self._scratch / "moving"

    @property
    def is_trained(self) -> bool:
        """Whether only `finish` is left to do."""
        return any(each.exists() for each in [self.saved, self._moving, *(self.path / name for name in _CONFIGS)])

    @contextlib.contextmanager
    def claimed(self, resume: bool) -> Iterator[dict[str, Any] | None]:
        """Yields the record of the run to resume, if any. A run that ends before its first step leaves none."""
        if self.path.exists() and not self.path.is_dir():
            raise InvalidArgument(f"--output must be a folder, and {self.path} is a file. Give another.")
        is_new = not self.path.exists()
        with file_errors(failure := f"The output folder {self.path} cannot be written"):
            self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as held:
            held.callback(os.close, folder := os.open(self.path, os.O_RDONLY))
            if not try_lock(folder):
                raise InvalidArgument(f"Another run is writing to {self.path}. Give another --output.")
            record = self._former_record(resume)
            with file_errors(failure):
                self._scratch.mkdir(exist_ok=True)
            try:
                yield record
            finally:
                self.tokens.unlink(missing_ok=True)
                self.eval_tokens.unlink(missing_ok=True)
                with contextlib.suppress(OSError):  # unless they are empty
                    self._scratch.rmdir()
                    if is_new:
                        self.path.rmdir()

    def write_record(self, record: dict[str, Any]) -> None:
        draft = self._scratch / _RECORD
        with draft.open("w") as file:
            json.dump({"format_version": _FORMAT_VERSION} | record, file, indent=2)
            file.flush()
            os.fsync(file)
        draft.replace(self.path / _RECORD)

    def recover_checkpoint(self) -> bool:
        """Whether there is one."""
        clear_up_after_kill(self.checkpoint)
        return self.checkpoint.exists()

    def folder_of(self, best: Best) -> Path:
        return self._best / f"step-{best.step}"

    def adopt_best(self, record: dict[str, Any], best: Best) -> None:
        """Once it is saved. The former one stays until the record names this, so a kill leaves one of them whole."""
        self.write_record(record | {"best": best._asdict()})
        for folder in set(self._best.iterdir()) - {self.folder_of(best)}:
            shutil.rmtree(folder)

    def recover_best(self, record: dict[str, Any]) -> Best | None:
        if not record["best"]:
            return None
        clear_up_after_kill(folder := self.folder_of(best := Best(**record["best"])))
        if not folder.exists():
            warn(f"{folder} is gone, so the result will be the best of the steps from here on.")
            return None
        return best

    def finish(self, chat_template: str | None) -> None:
        """Moves the result to the top, and removes the checkpoint. After a kill at any point, it can run again."""
        if self.saved.exists():
            if chat_template is not None:
                (self.saved / "chat_template.jinja").write_text(chat_template, encoding="utf-8")
                (self.saved / MANIFEST).unlink(missing_ok=True)
                write_manifest(self.saved)
            self.saved.rename(self._moving)
        for path in sorted(self._moving.glob("*"), key=lambda path: path.name in _CONFIGS):
            path.rename(self.path / path.name)
        for folder in [self.checkpoint, self._best, self._scratch]:
            shutil.rmtree(folder, ignore_errors=True)

    def _former_record(self, resume: bool) -> dict[str, Any] | None:
        path = self.path / _RECORD
        if not path.exists():
            # lost+found is in every freshly formatted volume.
            if others := {each.name for each in self.path.iterdir()} - {self._scratch.name, "lost+found"}:
                raise InvalidArgument(
                    f"{self.path} holds {min(others)}, and no run of this command. Give a new or empty --output."
                )
            shutil.rmtree(self._scratch, ignore_errors=True)
            return None
        if not resume:
            raise InvalidArgument(
                f"{self.path} holds an earlier run. Add --resume to go on with it, or give another --output."
            )
        with explained(f"{path} is damaged, so the run cannot resume"):
            record = {**json.loads(path.read_bytes())}
        if (version := record.pop("format_version", None)) not in (1, _FORMAT_VERSION):
            raise InvalidArgument(
                f"{path} has the format version {version}, and this shardwise knows only 1 to {_FORMAT_VERSION}. "
                "Resume with the one that began the run."
            )
        return from_version_1(record) if version == 1 else record
