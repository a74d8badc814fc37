"""From what the user asked for to a job that the ranks can run. Every refusal that needs no weights is made here."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from shardwise.checkpoint.source import ModelSource
from shardwise.cli.finetune.data import encode_data
from shardwise.cli.finetune.data_source import DataSource
from shardwise.cli.finetune.encoder import Encoder
from shardwise.cli.finetune.output import OutputFolder
from shardwise.cli.finetune.record import check_same_inputs, check_same_settings, describe, digests_of_model
from shardwise.cli.finetune.settings import Hyperparameters, RunSettings
from shardwise.cli.finetune.token_file import TokenFile
from shardwise.cli.finetune.training_template import TrainingTemplate
from shardwise.cli.flags import Keywords
from shardwise.config import Options
from shardwise.errors import InvalidArgument, warn
from shardwise.planning.sources import model_source


@dataclass(frozen=True)
class FinetuneRequest:
    model: str
    loading: Keywords = field(repr=False)  # options of `load`, which may hold a token
    data: DataSource
    output: OutputFolder
    resume: bool
    hparams: Hyperparameters
    execution: RunSettings


@dataclass(frozen=True)
class FinetuneJob:
    request: FinetuneRequest
    tokens: TokenFile
    warmup_steps: int
    steps: int
    record: dict[str, Any]


def prepare_job(request: FinetuneRequest, former: dict[str, Any] | None) -> FinetuneJob | None:
    """None if the former run has done every step, and saved its result."""
    hparams, folder, options = request.hparams, request.output.path, Options(**request.loading)
    source = model_source(request.model, options)
    config = source.read_config(dict(options.config_overrides or {}))
    _check_is_trainable(source, config)
    record = describe(source, hparams, options.config_overrides)
    if former:
        check_same_settings(former, record, folder)
    elif request.resume:
        warn(f"{folder} holds no run to resume, so a new one begins.")
    began = datetime.fromisoformat(former["began"]) if former else datetime.now()
    tokens = encode_data(request.data, _encoder(source, config, hparams, began), request.output.tokens)
    record |= {"data": str(request.data), "lines": tokens.lines, "tokens_digest": tokens.digest}
    record["model_digests"] = digests_of_model(request.model, request.loading)  # last, since it may download
    if former:
        check_same_inputs(former, record, source, folder)
        if request.output.is_trained:
            warn(f"The run in {folder} has no steps left.")
            return None
    return FinetuneJob(request, tokens, *hparams.schedule_for(tokens.lines), record | {"began": began.isoformat()})


def _check_is_trainable(source: ModelSource, config: Any) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    from shardwise.models.families.wrappers import WRAPPERS

    if source.whole.is_gguf or getattr(config, "quantization_config", None):
        raise InvalidArgument(f"{source.name} is quantized or a GGUF file, which cannot be trained. Give the original.")
    name = next(iter(config.architectures or []), "no class")
    is_causal = name.endswith("ForCausalLM") or name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    is_causal |= config.model_type in WRAPPERS and name.endswith("ForConditionalGeneration")  # trained on text
    if not is_causal or config.is_encoder_decoder:
        raise InvalidArgument(
            f"finetune trains causal language models, and the config of {source.name} names {name}. "
            "Train it with shardwise.train."
        )


def _encoder(source: ModelSource, config: Any, hparams: Hyperparameters, began: datetime) -> Encoder:
    tokenizer, text_config = source.read_tokenizer(config), config.get_text_config()
    if tokenizer is None:
        raise InvalidArgument(f"{source.name} has no tokenizer, so it cannot read the data. Save one beside it.")
    generation = source.generation_source.read_json("generation_config.json") or {}
    stated = [tokenizer.eos_token_id, generation.get("eos_token_id"), getattr(text_config, "eos_token_id", None)]
    listed = (token for each in stated for token in (each if isinstance(each, list) else [each]))
    stop_ids = [token for token in dict.fromkeys(listed) if token is not None and 0 <= token < len(tokenizer)]
    if not stop_ids:
        raise InvalidArgument(
            f"{source.name} has no end-of-sequence token. Set eos_token in its tokenizer_config.json."
        )
    max_length = hparams.length_for(getattr(text_config, "max_position_embeddings", None))
    is_adapters = source.tokenizer_source is not source.whole  # which may have added tokens
    vocabulary = max(text_config.vocab_size, len(tokenizer)) if is_adapters else text_config.vocab_size
    return Encoder(TrainingTemplate(tokenizer, hparams.chat_template, began), stop_ids, vocabulary, max_length)
