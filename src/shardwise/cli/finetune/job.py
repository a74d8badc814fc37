"""From what the user asked for to a job that the ranks can run. Every refusal that needs no weights is made here."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import numpy as np

from shardwise.checkpoint.source import ModelSource
from shardwise.cli.finetune.data import encode_data
from shardwise.cli.finetune.data_source import DataSource
from shardwise.cli.finetune.encoder import Encoder
from shardwise.cli.finetune.output import OutputFolder
from shardwise.cli.finetune.record import check_same_inputs, check_same_settings, describe, digests_of_model
from shardwise.cli.finetune.schedule import Schedule
from shardwise.cli.finetune.settings import Hyperparameters, RunSettings
from shardwise.cli.finetune.token_file import TokenFile
from shardwise.cli.finetune.training_template import TrainingTemplate
from shardwise.cli.flags import Keywords
from shardwise.config import Options
from shardwise.errors import InvalidArgument
from shardwise.logger import warn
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
    eval_data: DataSource | None = None

    def __post_init__(self) -> None:
        if self.eval_data and self.hparams.eval_fraction:
            raise InvalidArgument("Give one of --eval-fraction and --eval-data (or --eval-split), not both.")
        if not self.evaluates and (flag := self.hparams.first_given("eval_steps", "keep_last")):
            raise InvalidArgument(f"{flag} is for evaluation. Add --eval-data or --eval-fraction, or leave it out.")

    @property
    def evaluates(self) -> bool:
        return bool(self.eval_data or self.hparams.eval_fraction)


@dataclass(frozen=True)
class FinetuneJob:
    request: FinetuneRequest
    tokens: TokenFile
    eval_tokens: TokenFile  # the same file, unless there is evaluation data
    schedule: Schedule
    record: dict[str, Any]

    def evaluation_batches(self) -> Iterator[list[int]]:
        """Lines of `eval_tokens`."""
        lines = np.arange(self.eval_tokens.lines) if self.request.eval_data else self.schedule.split()[1]
        return (each.tolist() for each in self.schedule.batched(self.eval_tokens, lines))


def prepare_job(request: FinetuneRequest, former: dict[str, Any] | None) -> FinetuneJob | None:
    """None if the former run has done every step, and saved its result."""
    folder, options = request.output.path, Options(**request.loading)
    source = model_source(request.model, options)
    if former:
        hparams = request.hparams.for_data(former["is_preference"])
        check_same_settings(former, describe(source, hparams, options.config_overrides), folder)
    elif request.resume:
        warn(f"{folder} holds no run to resume, so a new one begins.")
    job = plan_job(request, datetime.fromisoformat(former["began"]) if former else datetime.now())
    record = job.record | {"model_digests": digests_of_model(request.model, request.loading)}  # last: it may download
    if former:
        check_same_inputs(former, record, source, folder)
        if request.output.is_trained:
            warn(f"The run in {folder} has no steps left.")
            return None
    return replace(job, record=record | {"best": former and former["best"]})


def plan_job(request: FinetuneRequest, began: datetime) -> FinetuneJob:
    """Encodes the data. No weights are fetched."""
    options = Options(**request.loading)
    source = model_source(request.model, options)
    config = source.read_config(dict(options.config_overrides or {}))
    _check_is_trainable(source, config)
    request = _for_quantization(request, source, config)
    if request.hparams.lora and source.adapters:
        raise InvalidArgument(
            f"{source.name} is an adapter, and PEFT would run a second one without it. Merge it with shardwise "
            "convert, and fine-tune the result."
        )
    if request.hparams.lora_targets:
        _check_targets(request)
    encoder = _encoder(source, config, request.hparams, began)
    tokens = eval_tokens = encode_data(request.data, encoder, request.output.tokens)
    hparams = request.hparams.for_data(tokens.is_preference)
    record = describe(source, hparams, options.config_overrides) | {"began": began.isoformat()}
    record |= {"data": str(request.data), "lines": tokens.lines, "tokens_digest": tokens.digest}
    record["is_preference"] = tokens.is_preference
    if request.eval_data:
        eval_tokens = encode_data(request.eval_data, encoder, request.output.eval_tokens)
        record |= {"eval_data": str(request.eval_data), "eval_digest": eval_tokens.digest}
        if eval_tokens.digest == tokens.digest:
            warn("The evaluation data is the training data, so its loss cannot show overfitting. Try --eval-fraction.")
    if tokens.is_preference != eval_tokens.is_preference:
        raise InvalidArgument("Only one of DATA and --eval-data has preference pairs. Give both the same kind of data.")
    schedule = Schedule(tokens, hparams, encoder.max_length)
    return FinetuneJob(replace(request, hparams=hparams), tokens, eval_tokens, schedule, record)


def _for_quantization(request: FinetuneRequest, source: ModelSource, config: Any) -> FinetuneRequest:
    """Activations would take more memory than quantizing saves, so by default they are recomputed."""
    execution = request.execution
    is_quantized = bool(request.hparams.quantize or getattr(config, "quantization_config", None))
    if is_quantized and not request.hparams.lora:
        raise InvalidArgument(
            f"{source.name} is quantized or a GGUF file, so its own weights cannot be trained. Add --lora, or give "
            "the original model."
        )
    if is_quantized and execution.mode != "1d":
        raise InvalidArgument(f"Quantized weights cannot be sharded in --mode {execution.mode}. Leave it out.")
    if execution.activation_checkpointing is None:
        execution = replace(execution, activation_checkpointing=is_quantized)
    return replace(request, execution=execution)


def _check_targets(request: FinetuneRequest) -> None:
    """PEFT would pass over a misspelt name, if another one matched."""
    from shardwise.cli.finetune.skeleton import adapted_layers, planner_for

    model = planner_for(request.model, request.loading).module
    for target in request.hparams.lora_targets or ():
        if not adapted_layers(model, [target]):
            known = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in adapted_layers(model, None)))
            raise InvalidArgument(f"--lora-targets names {target!r}, but the model's linear layers are {known}.")


def _check_is_trainable(source: ModelSource, config: Any) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    from shardwise.models.families.wrappers import WRAPPERS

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
