"""Writing a transformers model's tensors and configs as an ordinary checkpoint."""

import copy
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from shardwise.checkpoint.writer import save_folder
from shardwise.tensors.module_tree import set_config_dtype
from shardwise.tensors.sources import TensorSource


def save_pretrained(
    folder: str | os.PathLike[str],
    skeleton: Any,
    state: Mapping[str, TensorSource],
    dtypes: Mapping[str, str],
    add_files: Callable[[Path], object],
) -> None:
    from shardwise.autoshard.modules.checkpoint_layout import as_checkpoint

    def write_files(new: Path) -> None:
        add_files(new)
        write_configs(skeleton, new)

    save_folder(folder, *as_checkpoint(skeleton, state, dtypes), write_files)


def write_configs(model: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    set_config_dtype(config, model.dtype)
    settings = json.loads(config.to_json_string())
    if model._supports_sdpa and config._attn_implementation == "eager":  # the default would round otherwise
        settings["attn_implementation"] = "eager"
    (folder / "config.json").write_text(json.dumps(settings))
    if model.can_generate() and not (path := folder / "generation_config.json").exists():  # an LLM has its own
        model.generation_config.to_json_file(path)  # its save_pretrained refuses settings that loading accepts
