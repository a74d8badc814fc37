"""The inside of `LLM`: a loaded model, and turning prompts into requests for its ranks."""

import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

from shardwise.backends.platform import Platform
from shardwise.backends.registry import PLATFORMS
from shardwise.checkpoint.held_tower import HeldTower
from shardwise.combinations import STREAM, Limit
from shardwise.distributed.caller.local_pool import Rank, ranks_of
from shardwise.errors import check_integer
from shardwise.frontend import calls
from shardwise.frontend.adapters import Adapters
from shardwise.frontend.beam_search import BeamSearch
from shardwise.frontend.cache_files import CacheFiles
from shardwise.frontend.chat.constraints import ReplyGrammar
from shardwise.frontend.chat.protocol import ReplyPlan
from shardwise.frontend.chat.reader import ChatOptions
from shardwise.frontend.engine_client import EngineClient
from shardwise.frontend.generation_config import GenerationDefaults
from shardwise.frontend.grammar_reader import GrammarReader
from shardwise.frontend.inputs.image_prompts import ImageEncoder
from shardwise.frontend.inputs.prompts import Encoded, PromptReader, is_chat, name_of
from shardwise.frontend.inputs.token_finder import TokenFinder
from shardwise.frontend.outputs import OutputProcessor
from shardwise.frontend.reopening.files import OpenedFiles
from shardwise.frontend.sampling_params import SamplingParams, options_in_use, params_for_each
from shardwise.frontend.save import ModelFiles, save_decoder
from shardwise.frontend.unused_ids import tokenless_ids
from shardwise.models.weight_reader import tensors_on_ranks
from shardwise.planning.layout import ModelInfo
from shardwise.protocol.job import DecoderJob
from shardwise.protocol.logit_bias import LogitBias
from shardwise.protocol.messages import CompileSome, Grammar, Request, SamplingMetadata, Tokenless
from shardwise.tensors.dtypes import Array


@dataclass(eq=False)
class LLMEngine:
    """The ranks end when it is closed or dropped, so whatever still needs them keeps a reference to it."""

    client: EngineClient
    info: ModelInfo
    opened: OpenedFiles
    defaults: GenerationDefaults
    job: Any  # of the whole model, with no tensors if it is a DecoderJob
    weights_key: str | None  # the same only for the decoder with the same weights, from untouched files
    tower: HeldTower | None = None
    image_encoder: ImageEncoder | None = None
    purpose = "generating text"  # for messages

    def __post_init__(self) -> None:
        self.close = weakref.finalize(self, self.client.pool.close)
        info = self.info
        self.prompts = PromptReader(
            self.opened.tokenizer,
            info.vocabulary,
            info.context,
            info.images,
            info.embedding_width,
            given_width=self.job.spec.given_width if isinstance(self.job, DecoderJob) else 0,
            image_encoder=self.image_encoder,
        )
        if isinstance(self.job, DecoderJob) and self.job.spec.per_layer_embeddings:
            self.prompts = replace(self.prompts, token_finder=TokenFinder(self.job, self.client.ask))
        self.adapters = Adapters(self.job.adapters if isinstance(self.job, DecoderJob) else ())
        self.client.default_adapter = self.adapters.always_applied
        self.grammars = GrammarReader(self.prompts.require_tokenizer, info.vocabulary, self.client.tell_replicas)

    @property
    def files(self) -> ModelFiles:
        """For a model that was opened before, the first look imports transformers."""
        return self.opened.whole()

    @property
    def tokenizer(self) -> Any:
        return self.files.tokenizer

    @property
    def max_context(self) -> int:
        return self.prompts.context

    @property
    def route(self) -> str:
        return self.info.route

    @property
    def ranks(self) -> list[Rank]:
        return ranks_of(self.client.pool.pids, self.client.ready, self.info.devices, self.info.hosts)

    @property
    def platform(self) -> Platform:
        return PLATFORMS[self.info.backend]

    @cached_property
    def cache_files(self) -> CacheFiles:
        return CacheFiles(self.client, self.job, self.prompts, self.weights_key)

    def require_optimized(self, purpose: str) -> None:
        if not self.prompts.embedding_width:
            Limit.CALLS_ON_OWN_CODE.check([purpose])

    def save(self, folder: str | os.PathLike[str]) -> None:
        job, ask = self.job, self.client.ask
        self.client.check_open()
        if self.adapters.always_applied:
            Limit.UNMERGED_ADAPTER.check(["save"])
        if isinstance(job, DecoderJob):
            save_decoder(
                folder,
                job.spec,
                tensors_on_ranks(ask, job.spec, job.plan, job.quant_formats),
                job.dtype,
                self.files,
                self.tower.source if self.tower else None,
            )
        else:
            from shardwise.autoshard.handle.save import save_module
            from shardwise.autoshard.modules.skeleton import Skeleton

            save_module(
                folder,
                Skeleton.unpickled(job.skeleton).module,
                job.plan,
                partial(_ask_stages, ask, job.plan.tp),
                self.files.write,
            )

    def warmup(self) -> None:
        self.client.check_open()
        if not self.platform.compiles_ahead:
            return
        from huggingface_hub.utils.tqdm import tqdm

        with tqdm(desc="Compiling", unit=" programs", leave=False) as bar:
            while True:
                [(left, bar.total)] = self.client.ask(CompileSome())
                bar.update(bar.total - left - bar.n)
                if not left:
                    return

    def forward(self, prompt: object, wants: Literal["logits", "states"], adapter: object = None) -> list[Array]:
        """The hidden states of one prompt, if they are wanted, and then its logits."""
        self._check_caller()
        if self.info.decoder_start is not None:
            Limit.ENCODER_DECODER.check(["logits"])
        read = self.prompts.read_prompt(prompt, "The prompt", new_tokens=0)
        request = Request(self.client.new_id(), read.ids, SamplingMetadata(), wants=wants, embedded=read.embedded)
        return calls.fetch_arrays(self.client, replace(request, adapter=self.adapters.choose(adapter).number))

    def read_requests(
        self,
        inputs: Sequence[object],
        sampling_params: object,
        options: Mapping[str, Any],
        chat_options: ChatOptions,
        streaming: bool,
        adapter: object = None,
    ) -> calls.Work:
        """For prompts and chats as users give them. `options` override `sampling_params`."""
        params = params_for_each(len(inputs), sampling_params, options)
        prompts = []
        for index, (each, chosen) in enumerate(zip(inputs, self.adapters.for_each(len(inputs), adapter), strict=True)):
            kind, own = ("chat", chosen.chat_options(chat_options)) if is_chat(each) else ("prompt", chat_options)
            prompts.append(chosen.put_on(self.prompts.read_any(each, name_of(kind, index, inputs), own)))
        return self.build_requests(prompts, params, streaming)

    def build_requests(
        self, prompts: Sequence[Encoded], params: Sequence[SamplingParams], streaming: bool
    ) -> calls.Work:
        """Nothing is submitted yet, so a fault in any prompt runs none of them."""
        self._check_caller()
        tokenless, work = self._tokenless, list[OutputProcessor | BeamSearch]()
        # These can be large, so requests share one copy of each.
        distinct = {id(each): each for each in params}
        biases = {key: self._pack_bias(each) for key, each in distinct.items()}
        defaults = {key: self._defaults_for(each) for key, each in distinct.items()}
        stop_sets: dict[frozenset[int], frozenset[int]] = {}
        grammars: dict[tuple[int, ReplyPlan | None], Grammar | None] = {}
        for prompt_index, (prompt, given) in enumerate(zip(prompts, params, strict=True)):
            self._check_request(prompt, given, streaming)
            reply = prompt.reply
            if (key := (id(given), reply)) not in grammars:
                grammars[key] = self.grammars.read(given, ReplyGrammar(reply, given) if reply else None)
            sampling, stops = self._resolve(given, defaults[id(given)], prompt, grammars[key])
            if prompt.images:
                prompt.images.check(sampling.max_tokens)
            stop_ids = sampling.stop_ids | self.prompts.stop_ids(self.defaults.stop_strings(given))
            sampling = replace(
                sampling, stop_ids=stop_sets.setdefault(stop_ids, stop_ids), logit_bias=biases[id(given)]
            )
            special = self.prompts.skipped if given.skip_special_tokens else self.prompts.spelled
            if reply and given.skip_special_tokens:
                special = reply.protocol.special.by_id
            elif reply:
                reply, special = replace(reply, shows_special=True), reply.protocol.special.to_show
            is_incremental = streaming or bool(stops)
            new_request = partial(Request, incremental=is_incremental, inputs=prompt.inputs, embedded=prompt.embedded)
            for index in range(given.n if given.num_beams == 1 else 1):
                request = new_request(self.client.new_id(), prompt.ids, sampling, index, adapter=prompt.adapter)
                output = OutputProcessor(
                    request, prompt_index, stops, self.prompts.decode, special, reply, prompt.images
                )
                if given.num_beams == 1:
                    work.append(output)
                else:
                    work.append(BeamSearch(output, self.defaults.for_beams(given), self.prompts.vocabulary, tokenless))
        return work

    @cached_property
    def _tokenless(self) -> Array:
        """Listing a tokenizer takes a moment, so the ranks hear of these only when they first sample."""
        ids = tokenless_ids(self.prompts.tokenizer, self.prompts.vocabulary, self.defaults.eos_ids)
        if len(ids):
            self.client.tell_replicas(Tokenless(ids))
        return ids

    def _check_caller(self) -> None:
        if self.info.check_caller:
            self.info.check_caller()

    def _check_request(self, prompt: Encoded, given: SamplingParams, streaming: bool) -> None:
        used = [*options_in_use(given), *[STREAM] * streaming]
        if not self.info.reuses_prefixes:
            Limit.NO_PAGED_CACHE.check(used, route=self.info.route)
        if given.num_beams > 1:
            Limit.BEAMS.check(used)
        if prompt.embedded:
            Limit.PROMPT_EMBEDDINGS.check(used)
        if self.info.decoder_start is not None:
            Limit.ENCODER_DECODER.check(used)
        if given.stop:
            self.prompts.require_tokenizer("stop")

    def _pack_bias(self, given: SamplingParams) -> LogitBias | None:
        if not given.logit_bias:
            return None
        check_integer("A token id in logit_bias", max(given.logit_bias), 0, self.prompts.vocabulary - 1)
        return LogitBias.of(given.logit_bias)

    def _defaults_for(self, given: SamplingParams) -> GenerationDefaults:
        if not given.bad_words:
            return self.defaults
        banned = (ids for word in given.bad_words for ids in self.prompts.spellings(word))
        return replace(self.defaults, rules=self.defaults.rules.banning(banned))

    def _resolve(
        self, given: SamplingParams, defaults: GenerationDefaults, prompt: Encoded, grammar: Grammar | None
    ) -> tuple[SamplingMetadata, Sequence[str]]:
        """With the model's defaults, and for a chat the end of its turn. The second is the stop strings."""
        stops, reply = defaults.stop_strings(given), prompt.reply
        if reply and not given.ignore_eos:
            defaults = replace(defaults, eos_ids=reply.protocol.end_ids(defaults.eos_ids))
            stops = (*stops, *reply.protocol.stop_strings) if grammar is None or grammar.opening else stops
        return defaults.resolve(given, self.prompts.vocabulary, self.prompts.context, len(prompt.ids), grammar), stops


def _ask_stages(ask: Callable[[object], list[Any]], ranks: int, requests: object) -> list[Any]:
    """Joins what the ranks in the same place of each stage answer about a module's tensors."""
    answers = ask(requests)

    def joined(by_stage: list[Any]) -> Any:
        if all(isinstance(each, dict) for each in by_stage):
            return {name: entry for listed in by_stage for name, entry in listed.items()}
        return next((each for each in by_stage if each is not None and not isinstance(each, dict)), None)

    return [joined(answers[rank::ranks]) for rank in range(ranks)]
