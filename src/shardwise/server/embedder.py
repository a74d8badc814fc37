"""Vectors for texts, from an encoder on several ranks."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from threading import Event
from typing import TYPE_CHECKING, Any, NamedTuple

from shardwise.autoshard.api import load
from shardwise.autoshard.handle.handle import client_of
from shardwise.autoshard.protocol.messages import READS_ONLY_TOKENS
from shardwise.checkpoint.source import ModelSource
from shardwise.config import LoadArguments, Options
from shardwise.declarations import keywords_of
from shardwise.distributed.caller.local_pool import Rank
from shardwise.errors import InvalidArgument, ShardwiseError, check_integer, check_keywords
from shardwise.frontend.inputs.prompts import PromptReader, name_of
from shardwise.planning.sources import model_source, read_tokenizer

if TYPE_CHECKING:
    from torch import Tensor

BATCH_TOKENS = 4096  # padding included; a longer input runs alone
_GENERATING_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def is_embedding_model(model: str, options: Mapping[str, Any]) -> bool:
    """Whether it is an encoder, or has a sentence-transformers pipeline."""
    source = model_source(model, Options(**options))
    if source.whole.is_gguf:
        return False
    if source.find("modules.json"):
        return True
    config = (source.whole.read_json("config.json") or {}) | dict(options.get("config_overrides") or {})
    names = config.get("architectures") or []
    if config.get("is_decoder") or any(name.endswith(_GENERATING_CLASSES) for name in names):
        return False
    if any(name.endswith("EncoderModel") for name in names):
        return True
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    return config.get("model_type") in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not config.get("is_encoder_decoder")


class _Input(NamedTuple):
    ids: list[int]
    first_pooled: int = 0


class Embedder:
    """Takes LLM's options. Any thread may call it, and calls take turns batch by batch."""

    def __init__(self, model: str, **options: Any) -> None:
        check_keywords(options, keywords_of(Options))
        used = ("max_context", "tokenizer", "subfolder")  # the source's name has the last
        for_load = {name: value for name, value in options.items() if name not in used}
        for name in (name for name in for_load if name not in keywords_of(LoadArguments)):
            raise InvalidArgument(f"{name} is for generating text, and {model} makes embeddings. Leave it out.")
        checked = Options(**options)
        from shardwise.server.sentence_files import read_pipeline

        self._pipeline = read_pipeline(model_source(model, checked))
        source = self._pipeline.transformer
        config = source.read_config(dict(checked.config_overrides or {}))
        tokenizer = _read_tokenizer(source, config, checked, self._pipeline.lower_case)
        self._model = load(source.name, model_class=_encoder_class(source, config), **for_load)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            if getattr(config, "use_cache", False):
                self._model.config.use_cache = False
            context = self._find_context(tokenizer, checked.max_context)
            self._texts = PromptReader(tokenizer, config.get_text_config().vocab_size, context, is_for_embeddings=True)
            self._unpooled = self._count_unpooled_tokens()
            self._keywords: dict[str, bool] = {}
            self._may_pad = self._ignores_padding()
            if not client_of(self._model).session.platform.traces_modules:  # a traced program multiplies every row
                self._keywords[READS_ONLY_TOKENS] = True
            self._width = self._vectors([_Input([0, 1])]).shape[1]
            on_failure.pop_all()

    @property
    def ranks(self) -> list[Rank]:
        return list(self._model.ranks)

    @property
    def max_context(self) -> int:
        """The most tokens of one input."""
        return self._texts.context

    def embed(
        self, inputs: Sequence[str | Sequence[int]], dimensions: int | None = None, cancelled: Event | None = None
    ) -> tuple[list[list[float]], int]:
        """Each input's vector, and the tokens used. Ids run as they are, with no prompt or special tokens added."""
        if not isinstance(inputs, list | tuple) or not inputs:
            raise InvalidArgument("The inputs must be a list of at least one text or list of ids.")
        if dimensions is not None:
            check_integer("dimensions", dimensions, 1, self._width)
        read = [self._read(each, name_of("input", index, inputs)) for index, each in enumerate(inputs)]
        vectors: dict[int, list[float]] = {}
        for batch in _batches([len(each.ids) for each in read], self._may_pad):
            if cancelled and cancelled.is_set():
                raise ShardwiseError("The request was cancelled.")
            vectors.update(zip(batch, self._vectors([read[i] for i in batch], dimensions).tolist(), strict=True))
        return [vectors[i] for i in range(len(read))], sum(len(each.ids) for each in read)

    def check_open(self) -> None:
        """Raises RankFailed if a rank has died, and Closed after `close`."""
        client_of(self._model).session.check_open()

    def close(self) -> None:
        self._model.close()

    def _read(self, given: object, name: str) -> _Input:
        if not isinstance(given, str) or not given:
            ids, tokenizer = self._texts.read(given, name, new_tokens=0), self._texts.tokenizer
            first = tokenizer.encode("a")[0] if tokenizer else None
            if tokenizer and first in tokenizer.all_special_ids and ids[0] != first:  # they are another tokenizer's
                raise InvalidArgument(
                    f"{name} has ids that don't begin with {first}, as this model's do. Send text instead: "
                    "in LangChain, set check_embedding_ctx_length=False."
                )
            return _Input(ids)
        ids = self._texts.read(self._pipeline.prompt + given, name, new_tokens=0)
        if len(ids) <= self._unpooled:
            raise InvalidArgument(f"{name} has no tokens after the model's prompt.")
        return _Input(ids, self._unpooled)

    def _states(self, inputs: list[_Input], padding: int = 0) -> "Tensor":
        import torch

        longest = max(len(each.ids) for each in inputs)
        ids = torch.tensor([each.ids + [padding] * (longest - len(each.ids)) for each in inputs])
        mask = torch.arange(longest) < torch.tensor([[len(each.ids)] for each in inputs])
        states: Tensor = self._model(input_ids=ids, attention_mask=mask.long(), **self._keywords)[0]
        return states

    def _vectors(self, inputs: list[_Input], dimensions: int | None = None) -> "Tensor":
        import torch

        from shardwise.server.pooling import Normalize

        pooling, head = self._pipeline.pooling, self._pipeline.head
        rows = zip(self._states(inputs), inputs, strict=True)
        vectors: Tensor = head(torch.stack([pooling(row[: len(each.ids)], each.first_pooled) for row, each in rows]))
        if not vectors.isfinite().all():
            raise ShardwiseError('The model gave a vector that is not finite. Try dtype="float32".')
        vectors = vectors[:, : self._pipeline.dimensions][:, :dimensions]
        if dimensions and len(head) and isinstance(head[-1], Normalize):  # as with OpenAI, they keep a length of 1
            vectors = head[-1](vectors)
        return vectors

    def _find_context(self, tokenizer: Any, wanted: int | None) -> int:
        from shardwise.autoshard.generation.model import DEFAULT_CONTEXT, context_limit

        stated = self._pipeline.max_tokens or getattr(tokenizer, "model_max_length", None)
        limits = [each for each in (stated, context_limit(client_of(self._model).skeleton)) if each and each < 2**24]
        if wanted and limits and wanted > min(limits):
            raise InvalidArgument(f"max_context is {wanted}, but the model takes at most {min(limits)} tokens.")
        return wanted or min(limits, default=DEFAULT_CONTEXT)

    def _count_unpooled_tokens(self) -> int:
        if self._pipeline.pooling.include_prompt or not self._pipeline.prompt:
            return 0
        ids = self._texts.read(self._pipeline.prompt, "The model's prompt")
        return len(ids) - (ids[-1] in self._texts.tokenizer.all_special_ids)

    def _ignores_padding(self) -> bool:
        """Convolutions and Fourier layers don't, so there a vector would depend on the rest of its batch."""
        inputs = [_Input([2]), _Input([2] * min(self.max_context, 8))]
        return self._states(inputs, padding=0)[0, 0].allclose(self._states(inputs, padding=3)[0, 0], atol=1e-5)


def _batches(lengths: list[int], may_pad: bool) -> Iterator[list[int]]:
    """Indices of inputs of like length, the longest first."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        longest = lengths[batch[0]] if batch else 0
        if (len(batch) + 1) * longest > BATCH_TOKENS or lengths[index] < (longest / 2 if may_pad else longest):
            yield batch
            batch = []
        batch.append(index)
    yield batch


def _encoder_class(source: ModelSource, config: Any) -> str:
    from transformers import MODEL_FOR_TEXT_ENCODING_MAPPING

    if type(config) in MODEL_FOR_TEXT_ENCODING_MAPPING and not source.runs_own_code(config):
        return "AutoModelForTextEncoding"  # of T5, only the encoder
    if config.is_encoder_decoder:
        raise ShardwiseError(f"{source.name} ({config.model_type}) has no class for its encoder. Use shardwise.load.")
    return "AutoModel"


def _read_tokenizer(source: ModelSource, config: Any, options: Options, lower_case: bool) -> Any:
    from tokenizers import normalizers

    if (tokenizer := read_tokenizer(source, config, options)) is None:
        return None
    if any(tokenizer("a").get("token_type_ids", ())):
        raise ShardwiseError(f"{source.name} needs token_type_ids, which embeddings don't send. Use shardwise.load.")
    if lower_case:  # not str.lower, which would spoil special tokens
        backend = tokenizer.backend_tokenizer
        steps = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
    return tokenizer
