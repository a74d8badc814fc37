"""What a checkpoint is for. Telling that a model generates text imports nothing slow."""

from typing import Any, Literal

from shardwise.checkpoint.source import ADAPTER_CONFIG, ModelSource
from shardwise.config import Options

Task = Literal["generate", "embed", "score", "classify", "transcribe"]
POOLING_TASKS = ("embed", "score", "classify")
_GENERATING_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def task_of(source: ModelSource, options: Options) -> Task:
    """`source` includes any adapter."""
    if options.task != "auto":
        return options.task
    if source.whole.is_gguf:
        return "generate"
    if _has_classifier_adapter(source):
        return "classify"
    if (named := source.applied_to or source).find("modules.json"):
        kind = (named.read_json("config_sentence_transformers.json") or {}).get("model_type")
        return "score" if kind == "CrossEncoder" else "embed"
    config = _config_of(source, options)
    names = config.get("architectures") or []
    if has_classifier(source, options):
        return "classify"
    if config.get("model_type") == "whisper" and names in ([], ["WhisperForConditionalGeneration"]):
        return "transcribe"
    if is_qwen3_reranker(source, config.get("model_type")):
        return "score"
    if config.get("is_decoder") or any(name.endswith(_GENERATING_CLASSES) for name in names):
        return "generate"
    if any(name.endswith("EncoderModel") for name in names):
        return "embed"
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    is_encoder = config.get("model_type") in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not config.get("is_encoder_decoder")
    return "embed" if is_encoder else "generate"


def has_classifier(source: ModelSource, options: Options) -> bool:
    """Whether the checkpoint or an adapter holds the trained head of a sequence classifier."""
    names = _config_of(source, options).get("architectures") or []
    return any(name.endswith("ForSequenceClassification") for name in names) or _has_classifier_adapter(source)


def is_qwen3_reranker(source: ModelSource, model_type: object) -> bool:
    """As they were first published, only their names tell them from Qwen3's chat models."""
    last_part = source.whole.name.split("/snapshots/")[0].rpartition("/")[2]
    return model_type == "qwen3" and "rerank" in last_part.lower()


def _has_classifier_adapter(source: ModelSource) -> bool:
    return any((each.read_json(ADAPTER_CONFIG) or {}).get("task_type") == "SEQ_CLS" for each in source.adapters)


def _config_of(source: ModelSource, options: Options) -> dict[str, Any]:
    return (source.whole.read_json("config.json") or {}) | dict(options.config_overrides or {})
