"""Reading a checkpoint's sentence-transformers pipeline. Whatever would change the vectors is applied or refused."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import nn
from transformers.modeling_utils import load_state_dict

from shardwise.checkpoint.source import ModelSource
from shardwise.errors import ShardwiseError, explained
from shardwise.server.pooling import POOLING_SETTINGS, Dense, LayerNorm, Normalize, Pooling

_AFTER_POOLING: dict[str, type[nn.Module]] = {
    "Dense": Dense,
    "LayerNorm": LayerNorm,
    "Normalize": Normalize,
    "Dropout": nn.Identity,
}
_TRANSFORMER_FILES = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
# The lengths of queries and documents apply only to calls that name such a task.
_TRANSFORMER_SETTINGS = {"max_seq_length", "do_lower_case", "unpad_inputs", "query_length", "document_length"}
_PLAIN_TRANSFORMER = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}


@dataclass(frozen=True)
class Pipeline:
    transformer: ModelSource
    pooling: Pooling = field(default_factory=Pooling)
    head: nn.Sequential = field(default_factory=nn.Sequential)  # what follows the pooling
    max_tokens: int | None = None
    lower_case: bool = False
    prompt: str = ""
    dimensions: int | None = None


def read_pipeline(source: ModelSource) -> Pipeline:
    path = source.find("modules.json")
    pipeline = _read_modules(source, path) if path else Pipeline(source)
    if doubt := source.doubt("modules.json", "config_sentence_transformers.json", _TRANSFORMER_FILES[0]):
        raise ShardwiseError(
            f"{source.name} may have a pooling or a prompt of its own, which its vectors depend on.{doubt} "
            f"Start it once with the hub in reach, or if it has neither, give its folder: {source.local_folder()}"
        )
    return pipeline


def _read_modules(source: ModelSource, path: Path) -> Pipeline:
    with explained(f"The sentence-transformers files of {source.name} are not valid"):
        general = _read(source, "config_sentence_transformers.json")
        if (kind := general.get("model_type", "SentenceTransformer")) != "SentenceTransformer":
            raise ShardwiseError(f"{source.name} is a {kind}, which gives no single dense vector. Use shardwise.load.")
        modules = [(each["type"], PurePosixPath(each["path"])) for each in json.loads(path.read_bytes())]
        kinds = _check_kinds(source, [name for name, _ in modules])
        home, pooling, *others = (folder for _, folder in modules)
        settings = next(filter(None, (_read(source, home / name) for name in _TRANSFORMER_FILES)), {})
        _check_settings(source, "Transformer", settings, _TRANSFORMER_SETTINGS, _PLAIN_TRANSFORMER)
        if (pooling_settings := source.read_json(file := str(pooling / "config.json"))) is None:
            raise ShardwiseError(f"{source.name} has no {file}, which its modules.json calls for.{source.doubt(file)}")
        _check_settings(source, "Pooling", pooling_settings, POOLING_SETTINGS, {})
        prompt_name = general.get("default_prompt_name")
        return Pipeline(
            replace(source, name=f"{source.name}/{home}") if home.parts else source,  # the oldest use a subfolder
            Pooling.from_settings(pooling_settings),
            nn.Sequential(*(_build(source, *each) for each in zip(kinds[2:], others, strict=True))).eval(),
            settings.get("max_seq_length"),
            bool(settings.get("do_lower_case")),
            (general["prompts"][prompt_name] or "") if prompt_name else "",
            general.get("truncate_dim"),
        )


def _check_kinds(source: ModelSource, names: list[str]) -> list[str]:
    """Their packages differ between versions, so only the class names count."""
    kinds = [name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name for name in names]
    for place, kind in enumerate([*kinds, *["missing"] * (2 - len(kinds))]):
        if kind not in (["Transformer"] if place == 0 else ["Pooling"] if place == 1 else _AFTER_POOLING):
            raise ShardwiseError(
                f"Module {place} in the modules.json of {source.name} is {kind}. shardwise applies Transformer, then "
                f"Pooling, then any of {', '.join(_AFTER_POOLING)}. Use shardwise.load, and pool its states yourself."
            )
    return kinds


def _check_settings(
    source: ModelSource, kind: str, settings: Mapping[str, Any], known: Collection[str], plain: Mapping[str, Any]
) -> None:
    for name, value in settings.items():
        if value and name not in known and value != plain.get(name):
            raise ShardwiseError(
                f"The {kind} module of {source.name} has {name}={value!r}, which shardwise does not apply. "
                "Use shardwise.load, and pool its states yourself."
            )


def _build(source: ModelSource, kind: str, folder: PurePosixPath) -> nn.Module:
    settings = _read(source, folder / "config.json") if folder.parts else {}
    ends = {name: settings.pop(name, None) for name in ("module_input_name", "module_output_name")}
    _check_settings(source, kind, ends, (), dict.fromkeys(ends, "sentence_embedding"))
    with explained(f"The {kind} module in {folder} of {source.name} cannot be loaded"):
        with torch.device("meta"):
            module = _AFTER_POOLING[kind](**settings)
        if module.state_dict():
            file = source.find(str(folder / "model.safetensors")) or source.find(str(folder / "pytorch_model.bin"))
            if file is None:
                raise FileNotFoundError("it has neither model.safetensors nor pytorch_model.bin")
            weights = {name: each.to(torch.float32, copy=True) for name, each in load_state_dict(str(file)).items()}
            module.load_state_dict(weights, assign=True)
    return module.requires_grad_(False)


def _read(source: ModelSource, filename: str | PurePosixPath) -> dict[str, Any]:
    return source.read_json(str(filename)) or {}
