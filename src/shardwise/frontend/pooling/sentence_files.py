"""Reading a checkpoint's sentence-transformers pipeline. Whatever would change the results is applied or refused."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from transformers.modeling_utils import load_state_dict

from shardwise.checkpoint.source import ModelSource
from shardwise.errors import ShardwiseError, explained
from shardwise.frontend.pooling.layers import POOLING_SETTINGS, Dense, LayerNorm, Normalize, Pooling
from shardwise.frontend.pooling.templates import MessageTemplate

Output = Literal["states", "logits", "next_token"]  # what the transformer gives
_AFTER_POOLING: dict[str, type[nn.Module]] = {
    "Dense": Dense,
    "LayerNorm": LayerNorm,
    "Normalize": Normalize,
    "Dropout": nn.Identity,
}
_VECTOR = "sentence_embedding"
_GENERAL_FILE = "config_sentence_transformers.json"
_TRANSFORMER_FILES = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_TRANSFORMER_SETTINGS = {
    *("max_seq_length", "query_length", "document_length", "do_lower_case", "unpad_inputs"),
    *("transformer_task", "modality_config", "processing_kwargs"),
}


class _Task(NamedTuple):
    output: Output
    field: str  # of the model's result
    passed_as: str  # to the next module
    followers: list[str]  # the modules that must come next


_TASKS = {
    "feature-extraction": _Task("states", "last_hidden_state", "token_embeddings", ["Pooling"]),
    "sequence-classification": _Task("logits", "logits", "scores", []),
    "text-generation": _Task("next_token", "logits", "causal_logits", ["LogitScore"]),
}


@dataclass(frozen=True)
class Pipeline:
    transformer: ModelSource
    output: Output | None = None  # None where the checkpoint has no pipeline
    is_cross_encoder: bool = False
    pooling: Pooling = field(default_factory=Pooling)
    head: nn.Sequential = field(default_factory=nn.Sequential)  # what follows the pooling
    answer_ids: tuple[int, ...] = ()  # a language model's token for yes, and perhaps that for no
    template: MessageTemplate | None = None
    max_tokens: int | None = None
    side_limits: Mapping[str, int | None] = field(default_factory=dict)  # for "query" and "document"
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    dimensions: int | None = None
    similarity: str = "cosine"
    activation: str | None = None  # the class that a cross-encoder applies to its scores


def read_pipeline(source: ModelSource) -> Pipeline:
    path = source.find("modules.json")
    pipeline = _read_modules(source, path) if path else Pipeline(source)
    if doubt := source.doubt("modules.json", _GENERAL_FILE, _TRANSFORMER_FILES[0]):
        raise ShardwiseError(
            f"{source.name} may have a pooling or a prompt of its own, which its results depend on.{doubt} "
            f"Start it once with the hub in reach, or if it has neither, give its folder: {source.local_folder()}"
        )
    return pipeline


def _read_modules(source: ModelSource, path: Path) -> Pipeline:
    with explained(f"The sentence-transformers files of {source.name} are not valid"):
        general = _read(source, _GENERAL_FILE)
        if (kind := general.get("model_type", "SentenceTransformer")) not in ("SentenceTransformer", "CrossEncoder"):
            raise ShardwiseError(f"{source.name} is a {kind}, which gives no single dense vector. Use shardwise.load.")
        modules = [(each["type"], PurePosixPath(each["path"])) for each in json.loads(path.read_bytes())]
        home, *folders = (folder for _, folder in modules)
        settings = next(filter(None, (_read(source, home / name) for name in _TRANSFORMER_FILES)), {})
        task = _read_task(source, settings, kind == "CrossEncoder")
        kinds = _check_kinds(source, [name for name, _ in modules], task)
        prompts = {name: text or "" for name, text in (general.get("prompts") or {}).items()}
        pipeline = Pipeline(
            replace(source, name=f"{source.name}/{home}") if home.parts else source,  # the oldest use a subfolder
            task.output,
            kind == "CrossEncoder",
            template=_read_template(source, settings, task),
            max_tokens=settings.get("max_seq_length"),
            side_limits={side: settings.get(f"{side}_length") for side in ("query", "document")},
            lower_case=bool(settings.get("do_lower_case")),
            prompts=prompts,
            default_prompt=prompts[name] if (name := general.get("default_prompt_name")) else "",
            dimensions=general.get("truncate_dim"),
            similarity=general.get("similarity_fn_name") or "cosine",
            activation=general.get("activation_fn"),
        )
        if task.output == "logits":
            return pipeline
        if (next_settings := source.read_json(file := str(folders[0] / "config.json"))) is None:
            raise ShardwiseError(f"{source.name} has no {file}, which its modules.json calls for.{source.doubt(file)}")
        if task.output == "next_token":
            yes, no = next_settings.pop("true_token_id"), next_settings.pop("false_token_id", None)
            _check_settings(source, "LogitScore", next_settings, (), {"module_input_name": task.passed_as})
            return replace(pipeline, answer_ids=(yes,) if no is None else (yes, no))
        _check_settings(source, "Pooling", next_settings, POOLING_SETTINGS, {})
        head = _build_head(source, kinds[2:], folders[1:], "scores" if pipeline.is_cross_encoder else _VECTOR)
        return replace(pipeline, pooling=Pooling.from_settings(next_settings), head=head)


def _read_task(source: ModelSource, settings: Mapping[str, Any], is_cross_encoder: bool) -> _Task:
    name = settings.get("transformer_task", "feature-extraction")
    if name not in (_TASKS if is_cross_encoder else ["feature-extraction"]):
        _check_settings(source, "Transformer", {"transformer_task": name}, (), {})
    task = _TASKS[name]
    _check_settings(source, "Transformer", settings, _TRANSFORMER_SETTINGS, {"module_output_name": task.passed_as})
    return task


def _read_template(source: ModelSource, settings: Mapping[str, Any], task: _Task) -> MessageTemplate | None:
    """A model that takes messages reads plain texts as messages too. Its other modalities play no part."""
    modalities, processing = settings.get("modality_config") or {}, settings.get("processing_kwargs") or {}
    if modalities and not {"message", "text"} & modalities.keys():
        _check_settings(source, "Transformer", {"modality_config": modalities}, (), {})
    call = modalities.get("message") or modalities.get("text") or {}
    _check_settings(source, "Transformer", call, ["format"], {"method": "forward", "method_output_name": task.field})
    _check_settings(source, "Transformer", processing, ["chat_template", "image", "video", "audio"], {})
    variables = processing.get("chat_template") or {}
    of_tokens = {name: variables.get(name) for name in ("max_length", "truncation", "padding", "chat_template")}
    _check_settings(source, "Transformer", of_tokens, (), {})
    if "message" not in modalities:
        return None
    return MessageTemplate(has_parts=call.get("format") == "structured", variables=variables)


def _check_kinds(source: ModelSource, names: list[str], task: _Task) -> list[str]:
    """Their packages differ between versions, so only the class names count."""
    kinds = [name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name for name in names]
    first, later = ["Transformer", *task.followers], list(_AFTER_POOLING) * (task.output == "states")
    for place, kind in enumerate([*kinds, *["missing"] * (len(first) - len(kinds))]):
        if kind not in (first[place : place + 1] or later):
            applied = ", then ".join([*first, *[f"any of {', '.join(later)}"] * bool(later)])
            raise ShardwiseError(
                f"Module {place} in the modules.json of {source.name} is {kind}. shardwise applies {applied}. "
                "Use shardwise.load, and pool its states yourself."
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


def _build_head(source: ModelSource, kinds: list[str], folders: list[PurePosixPath], result: str) -> nn.Sequential:
    """Modules pass their results by name. Each must read what the one before it wrote."""
    head, latest = nn.Sequential(), _VECTOR
    for kind, folder in zip(kinds, folders, strict=True):
        settings = _read(source, folder / "config.json") if folder.parts else {}
        reads = settings.pop("module_input_name", None) or _VECTOR
        _check_settings(source, kind, {"module_input_name": reads}, (), {"module_input_name": latest})
        latest = settings.pop("module_output_name", None) or reads
        head.append(_build(source, kind, folder, settings))
    _check_settings(source, "last", {"module_output_name": latest}, (), {"module_output_name": result})
    return head.eval()


def _build(source: ModelSource, kind: str, folder: PurePosixPath, settings: Mapping[str, Any]) -> nn.Module:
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
