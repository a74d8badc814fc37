"""Choosing the best route on which a model's own code gives the results of its plain forward."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from shardwise.autoshard.generation.length_branches import LengthBranches
from shardwise.autoshard.generation.survey import Obstacle, Survey
from shardwise.autoshard.generation.token_axis import TokenAxis, outside_of, unusual_length, without_cache
from shardwise.autoshard.generation.trials import Trials, special_ids
from shardwise.autoshard.modules.outputs import CACHE_FIELDS, cache_fields, tensors_in
from shardwise.autoshard.modules.quiet import quiet_transformers
from shardwise.autoshard.probe.cache import probe_key
from shardwise.autoshard.probe.calls import headline, plain_autograd
from shardwise.autoshard.probe.inputs import token_ids
from shardwise.autoshard.probe.stand_in import with_stand_ins
from shardwise.autoshard.runner.mixers import in_turn, with_short_chunks
from shardwise.autoshard.runner.packed import PackedForward
from shardwise.autoshard.runner.route import Layer, Route
from shardwise.autoshard.runner.stage import Cut
from shardwise.checkpoint.result_cache import kept
from shardwise.errors import InvalidArgument, ShardwiseError
from shardwise.sharding.regions import pattern_of
from shardwise.tensors.module_tree import copy_structure, replace_tensors

_LEAST_LAYERS = 4
_ATTEMPTS = 3  # rounding may tip a near tie between experts, but hardly on other tokens too


class RouteCheck:
    """It runs in the caller, on the CPU, in float32 and with random weights. Its verdicts are kept on disk."""

    def __init__(self, skeleton: Any, context: int, takes_images: bool) -> None:
        self._skeleton, self._context, self._takes_images = skeleton, context, takes_images
        self._name = type(skeleton).__name__

    @cached_property
    def route(self) -> Route:
        key = probe_key(self._skeleton, "route", self._context, self._takes_images)
        with _undisturbed():
            return Route.from_json(kept(key, lambda: self._choose().to_json()))

    def cuts(self, stages: Sequence[range]) -> list[Cut]:
        """`stages` has each one's part of the route's layers."""
        table = self._skeleton.get_input_embeddings()
        embedding = next((path for path, each in self._skeleton.named_modules() if each is table), None)
        choices = [[Cut.of(self.route, own, spared) for own in stages] for spared in (embedding, None)]

        def first_that_passes() -> int | str:
            for index, cuts in enumerate(choices):
                if not (fault := self._fault(self.route, lambda trials: trials.packed(self.route, cuts))):  # noqa: B023
                    return index
            return fault

        with _undisturbed():
            found = kept(probe_key(self._skeleton, "stages", self._context, list(map(str, stages))), first_that_passes)
        if isinstance(found, str):
            raise InvalidArgument(f"{self._name} cannot be cut into {len(stages)} stages: {found}. Use pp=1.")
        return choices[int(found)]

    @cached_property
    def _stand_in(self) -> Any:
        from shardwise.checkpoint.meta_model import initial_buffers  # slow to import

        buffers = initial_buffers(self._skeleton)
        model = replace_tensors(copy_structure(self._skeleton), lambda name, tensor: buffers.get(name, tensor))
        return with_short_chunks(with_stand_ins(model))

    def _choose(self) -> Route:
        route = self._uncached()
        if route.decoder_start is not None:
            return self._with_own_cache(replace(route, obstacle="it is an encoder-decoder"))
        try:
            packed = self._packed(route)
        except Obstacle as obstacle:
            if self._fault(route, lambda trials: trials.later_tokens(route)):
                raise ShardwiseError(
                    f"With this config, {self._name} is not causal: a token's logits depend on later tokens. Use "
                    "shardwise.load, or config_overrides={'is_decoder': True} if it was trained as a decoder."
                ) from None
            return self._with_own_cache(replace(route, obstacle=str(obstacle)))
        if not self._takes_images:
            return packed
        own = self._with_own_cache(packed)  # for requests with images
        if packed.mixers and own.cache_field:  # those would leave snapshots of states that nothing wrote
            return replace(own, obstacle="it takes images and has recurrent layers", attention=(), mixers=())
        return replace(own, kind=packed.kind, obstacle="")

    def _uncached(self) -> Route:
        start = _decoder_start(self._skeleton)
        try:
            vocabulary = self._call(8, start, use_cache=False).logits.shape[-1]
        except Exception as error:
            raise ShardwiseError(
                f"{self._name} cannot run on token ids alone ({headline(error)}). Use shardwise.load."
            ) from error
        return Route("uncached", "", vocabulary, decoder_start=start)

    def _packed(self, uncached: Route) -> Route:
        tokens = min(unusual_length(self._skeleton), self._context)
        ids = token_ids(self._skeleton.config, tokens)[:1]
        try:
            short = Survey(copy_structure(self._stand_in), ids[:, :9], self._context)
            survey = Survey(copy_structure(self._stand_in), ids, self._context)
        except Obstacle:
            raise
        except Exception as error:
            raise Obstacle(f"it raises {headline(error)} with another attention function") from error
        for first, second in zip(short.mixers, survey.mixers, strict=False):
            if first.state_items != second.state_items:
                raise Obstacle(f"{pattern_of(first.module)} keeps a growing cache of its own")
        route = replace(
            uncached,
            kind="recurrent" if survey.mixers else "paged",
            attention=tuple(survey.attention),
            mixers=tuple(survey.mixers),
            layers=tuple(survey.layers),
            head=survey.head,
            ends_with_head=survey.ends_with_head,
        )
        if fault := self._fault(route, lambda trials: trials.packed(route) or self._across_tokens(route, ids)):
            raise Obstacle(f"on packed tokens, {fault}")
        full_step, skipped = partial(Trials.full_step, route=route, context=self._context), self._repeats(route)
        if (fault := self._fault(route, full_step, skipped)) and (
            not skipped or (fault := self._fault(route, full_step))
        ):
            raise Obstacle(f"in a long step, {fault}")
        if fault := self._fault(route, lambda trials: trials.as_if_long(route, tokens, self._context)):
            raise Obstacle(f"if a step seems to have max_context tokens, {fault}")
        if fault := self._fault(route, lambda trials: trials.far_neighbour(route, self._context - 1)):
            raise Obstacle(f"beside a sequence of max_context tokens, {fault}")
        return route

    def _repeats(self, route: Route) -> Sequence[Layer]:
        """The layers after the last that is the first of its kind. They would only make a long step slow."""

        def kind_of(layer: Layer) -> object:
            module = self._skeleton.get_submodule(layer.module)
            windows = [each.window for each in route.attention if each.module.startswith(f"{layer.module}.")]
            return *map(type, module.modules()), *(each.shape for each in module.parameters()), *windows

        kinds = list(map(kind_of, route.layers))
        return route.layers[max([_LEAST_LAYERS, *(kinds.index(each) + 1 for each in kinds)]) :]

    def _across_tokens(self, route: Route, ids: torch.Tensor) -> str | None:
        model, [tokens] = copy_structure(self._stand_in), ids.tolist()
        forward = PackedForward(model, route, Cut(), range(route.vocabulary), "cpu", in_turn)
        token_axis = TokenAxis(model, len(tokens), outside_of(model, [each.module for each in route.mixers]), True)
        branches = LengthBranches(len(tokens), self._context, token_axis.is_watching)
        with token_axis, branches:
            forward.without_cache(tokens)
        return token_axis.found or branches.found

    def _with_own_cache(self, uncached: Route) -> Route:
        try:
            short, long = (self._call(tokens, uncached.decoder_start, use_cache=True) for tokens in (5, 8))
            field = cache_fields(long)[0]
        except Exception:
            return replace(uncached, obstacle=f"{uncached.obstacle}, and it returns no cache")
        model, tokens = copy_structure(self._stand_in), min(unusual_length(self._skeleton), self._context)
        if uncached.decoder_start is None:
            # Experts work on rows with two axes, and may count their tokens.
            with TokenAxis(model, tokens, without_cache(model), is_packed=False) as token_axis:
                model(input_ids=token_ids(model.config, tokens)[:1], use_cache=True)
            if token_axis.found:
                return replace(uncached, obstacle=f"{token_axis.found}, and is given no cache")
        items = max(0, _items(long[field]) - _items(short[field])) // 3
        # transformers renames an output's field, but not the arguments of code that comes with a model.
        parameters = inspect.signature(self._skeleton.forward).parameters
        cached = replace(
            uncached,
            kind="own_cache",
            cache_field=field,
            cache_argument=next((name for name in (field, *CACHE_FIELDS) if name in parameters), field),
            cache_items_per_token=items,
            cache_items_per_sequence=max(0, _items(long[field]) - 8 * items),
        )
        for route in (replace(cached, interleaves=True), cached):
            if not (fault := self._fault(route, partial(Trials.own_cache, route=route, context=self._unscaled))):
                return replace(route, uncached_tokens=tuple(self._tokens_that_spoil_the_cache(route)))
        return replace(uncached, obstacle=f"{uncached.obstacle}, and with its own cache, {fault}")

    @property
    def _unscaled(self) -> int:
        """Past this length, scaled RoPE makes transformers' own cached steps differ from a plain forward."""
        config = self._skeleton.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        lengths = getattr(config, "max_position_embeddings", 0), rope.get("original_max_position_embeddings")
        return min([self._context, *(each for each in lengths if isinstance(each, int) and each > 0)])

    def _tokens_that_spoil_the_cache(self, route: Route) -> Iterator[int]:
        for token in special_ids(self._skeleton.config.get_text_config(), route.vocabulary):
            if self._fault(route, partial(Trials.own_cache, route=route, context=4, special=token)):
                yield token

    def _call(self, tokens: int, decoder_start: int | None, use_cache: bool) -> Any:
        ids = token_ids(self._skeleton.config, tokens)[:1]
        target = {} if decoder_start is None else {"decoder_input_ids": ids}
        return copy_structure(self._stand_in)(input_ids=ids, **target, use_cache=use_cache, return_dict=True)

    def _fault(self, route: Route, trial: Callable[[Trials], str | None], skipped: Sequence[Layer] = ()) -> str:
        """Empty if it passes."""
        for seed in range(_ATTEMPTS):
            try:
                if not (fault := trial(Trials(self._stand_in, route.vocabulary, seed, skipped))):
                    return ""
            except Exception as error:  # the model's own code, under conditions that it was not written for
                return f"it raises {headline(error)}"
        return str(fault)


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    quiet, same_draws = warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[])
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the tensors are small, and the ranks are starting on the same cores
    try:
        with quiet_transformers(), quiet, plain_autograd(), torch.no_grad(), same_draws:
            yield
    finally:
        torch.set_num_threads(threads)


def _decoder_start(model: Any) -> int | None:
    if not getattr(model.config, "is_encoder_decoder", False):
        return None
    names, configs = ("decoder_start_token_id", "bos_token_id"), (model.generation_config, model.config)
    for start in (getattr(each, name, None) for name in names for each in configs):
        if isinstance(start, int):
            return start
    raise ShardwiseError(f"{type(model).__name__} has no decoder_start_token_id. Give one in config_overrides.")


def _items(cache: Any) -> int:
    """An encoder-decoder's token is in only one of its two caches."""
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", None)
    return sum(tensor.numel() for tensor in tensors_in(cache if layers is None else [vars(each) for each in layers]))
