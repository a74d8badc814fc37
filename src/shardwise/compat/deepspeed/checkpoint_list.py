"""DeepSpeed's lists of checkpoint files: presenting one as a model's folder, and adding one to a save."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from shardwise.autoshard.modules.save import write_configs
from shardwise.checkpoint.catalog import list_file
from shardwise.checkpoint.foreign.deepspeed import LISTING
from shardwise.checkpoint.index_paths import find_listed
from shardwise.checkpoint.manifest import add_to_manifest
from shardwise.checkpoint.source import ModelSource
from shardwise.compat.deepspeed.settings import read_document
from shardwise.errors import InvalidArgument, explained
from shardwise.quantization.methods.saved import METHOD

_USE_TRANSFORMERS = "Load the weights into the model yourself, and leave checkpoint out."


@dataclass(frozen=True)
class ListedCheckpoint:
    listing: Mapping[str, Any]
    files: dict[str, Path]  # by their names in the listing

    def link_into(self, folder: Path) -> None:
        if isinstance(self.listing["checkpoints"], Mapping):  # each rank's pieces
            links, document, filename = self.files, self.listing, LISTING
        else:
            links = {f"{index}-{path.name}": path for index, path in enumerate(self.files.values())}
            weight_map = {name: link for link, path in links.items() for name in list_file(path)}
            document, filename = {"weight_map": weight_map}, "model.safetensors.index.json"
        for link, path in links.items():
            (folder / link).parent.mkdir(parents=True, exist_ok=True)
            (folder / link).symlink_to(path)
        (folder / filename).write_text(json.dumps(document, default=str))
        if self.listing.get("dtype") == "int8" and filename != LISTING:
            config = json.loads((folder / "config.json").read_bytes())
            (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": METHOD}}))


def read_checkpoint(given: Any, base_dir: Any) -> ListedCheckpoint:
    path = Path(given).absolute() if isinstance(given, str | os.PathLike) else None
    if path and path.is_dir():
        path /= LISTING
    listing = read_document("checkpoint", path or given)
    if str(kind := listing.get("type", "ds_model")).lower() not in ("ds_model", "bloom"):
        raise InvalidArgument(f"checkpoint has the type {kind!r}, not 'ds_model' or 'BLOOM'. {_USE_TRANSFORMERS}")
    listed = listing.get("checkpoints")
    in_pieces = isinstance(listed, Mapping)
    groups: list[Any] = list(listed.values()) if isinstance(listed, Mapping) else [listed]
    if not all(isinstance(group, list | tuple) for group in groups) or not any(groups):
        raise InvalidArgument(f'The "checkpoints" of checkpoint must list the weights\' files, not {listed!r}.')
    names = [str(name) for group in groups for name in group]
    is_saved = False  # scripts also write lists under a save's name, for files that lie elsewhere
    if path and path.name == LISTING and not base_dir:
        is_saved = any(not Path(name).is_absolute() and (path.parent / name).exists() for name in names)
    with explained(f"base_dir must be a folder, not {base_dir or listing.get('base_dir')!r}", InvalidArgument):
        base = Path(base_dir or listing.get("base_dir") or "").absolute()
    if path and is_saved:  # its own base_dir is as it was typed, and the folder may have moved
        base = path.parent
    if is_saved or in_pieces:
        return ListedCheckpoint(listing, {name: find_listed(ModelSource(str(base)), LISTING, name) for name in names})
    for missing in (base / name for name in names if not (base / name).is_file()):
        raise InvalidArgument(f"checkpoint lists {missing}, which is no file. Give base_dir, or absolute paths.")
    return ListedCheckpoint(listing, {name: base / name for name in names})


@contextmanager
def as_folder(model: Any, checkpoint: ListedCheckpoint | None) -> Iterator[Path]:
    """The model's config, with the checkpoint's weights or else its own. Ranks need it only while they load."""
    with TemporaryDirectory(prefix="shardwise-") as name:
        folder = Path(name)
        with explained(f"The model cannot be passed to the ranks through {folder}. Set TMPDIR to a place with room"):
            write_configs(model, folder)
            if checkpoint:
                checkpoint.link_into(folder)
            else:
                torch.save(model.state_dict(), folder / "pytorch_model.bin")
        yield folder


def add_listing(folder: Path, ranks: int, dtype: str) -> None:
    """Scripts reload a save by this file. Its tensors are whole, so `tp_size` is only a default."""
    files = sorted(path.name for path in folder.glob("*.safetensors"))
    listing = {"type": "ds_model", "base_dir": str(folder), "checkpoints": files, "version": 1.0}
    with explained(f"{LISTING} cannot be added to {folder}"):
        (folder / LISTING).write_text(json.dumps(listing | {"tp_size": ranks, "dtype": dtype}, indent=2) + "\n")
        add_to_manifest(folder, LISTING)
