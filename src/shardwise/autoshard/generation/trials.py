"""Running a model with random weights as the engine would, and comparing each layer's output with a plain forward's."""

import contextlib
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardwise.autoshard.generation.pretended_length import PretendedLength
from shardwise.autoshard.probe.stand_in import StandIn, noise
from shardwise.autoshard.runner.lockstep import Lockstep
from shardwise.autoshard.runner.mixers import in_turn
from shardwise.autoshard.runner.own_cache import OwnCacheRunner
from shardwise.autoshard.runner.packed import PackedForward, PackedRunner
from shardwise.autoshard.runner.route import Layer, Route
from shardwise.autoshard.runner.stage import Cut
from shardwise.backends.cache_spec import CacheGroups
from shardwise.backends.interface import BLOCK_TOKENS, NO_STATE, Capacity, Chunk, Segment
from shardwise.backends.model_runner import Logits, ModelRunner
from shardwise.backends.reference.backend import ReferenceBackend
from shardwise.backends.reference.module_forward import run_module
from shardwise.distributed.collectives.subgroups import Single
from shardwise.sharding.regions import pattern_of
from shardwise.tensors.dtypes import Array
from shardwise.tensors.module_tree import copy_structure, missing, repeated_layers, replace_tensors

_TOLERANCE = 3e-4  # of a row's norm; rounding gives about 1e-6
_LENGTHS = 40, 23, 21  # the last text starts with a block of the first
# Of each step: which text, and which of its tokens.
_PACKED_STEPS = [
    [(0, 0, 19), (1, 0, 1)],
    [(1, 1, 21), (0, 19, 20)],
    [(0, 20, 39), (2, BLOCK_TOKENS, 21), (1, 21, 22)],
    [(0, 39, 40), (1, 22, 23)],
]
_LONG_PROMPT = 140  # for a model's own cache, which may lack what only a later token looks back at
_FULL_STEP = 512
_TABLES = [0, 1, 2], [3, 4], [0, 5]
_CAPACITY = Capacity(step_tokens=2 * _FULL_STEP, step_outputs=128, cache_blocks=6 + _FULL_STEP // BLOCK_TOKENS)

Rows = list[Array]  # each layer's outputs and then the logits, all [tokens, width]


class Trials:
    """Each method says what differs, or returns None."""

    def __init__(self, stand_in: Any, vocabulary: int, seed: int, skipped: Sequence[Layer] = ()) -> None:
        """The `skipped` layers pass their input on."""
        self._stand_in, self._vocabulary, self._skipped = stand_in, vocabulary, skipped
        self._names = [*repeated_layers(stand_in), ""]
        has_encoder = getattr(stand_in.config, "is_encoder_decoder", False)
        of_encoder = set(stand_in.get_encoder().modules()) if has_encoder else set()  # which runs only for the prompt
        self._of_decoder = [name for name in self._names[:-1] if stand_in.get_submodule(name) not in of_encoder]
        ordinary = np.setdiff1d(np.arange(vocabulary), special_ids(stand_in.config, vocabulary)).astype(int)
        generator = np.random.default_rng(seed)
        self._ordinary = [generator.choice(ordinary, length).tolist() for length in _LENGTHS]
        # Some models treat these in a way of their own, as padding or as the start of another text.
        texts = [list(each) for each in self._ordinary]
        for place, token in zip(range(7, _LENGTHS[0], 3), special_ids(stand_in.config, vocabulary), strict=False):
            texts[0][place] = token
        texts[2][:BLOCK_TOKENS] = texts[0][:BLOCK_TOKENS]
        self._texts = texts

    def later_tokens(self, route: Route) -> str | None:
        """Whether they change earlier ones."""
        text = self._ordinary[0]
        return self._first_difference(self._plain(route, text[:5], 5), [a[:5] for a in self._plain(route, text[:8], 8)])

    def own_cache(self, route: Route, context: int, special: int | None = None) -> str | None:
        """The second token of each text is any `special` one."""
        lockstep, model = Lockstep(), self._model()
        for module in model.modules():  # at least wherever a rank's forwards would take turns
            if any(isinstance(each, StandIn) for each in module._parameters.values()):
                module.register_forward_hook(partial(_pause, lockstep))
        runner = OwnCacheRunner(model, route, range(self._vocabulary), "cpu", Single(), lockstep.run)
        prompts = [max(1, min(_LONG_PROMPT, context - 2)), 1]
        texts = [np.resize(text, length + 2).tolist() for text, length in zip(self._ordinary, prompts, strict=False)]
        for number, length in enumerate(prompts):
            texts[number][1] = texts[number][1] if special is None else special
            runner.open_request(number, texts[number][:length], None)
        whole = [self._plain(route, text, 3, length) for text, length in zip(texts, prompts, strict=True)]
        with contextlib.closing(lockstep):
            for step, order in enumerate([(0, 1), (1, 0), (0, 1)]):
                spans = [(text, step and prompts[text] + step - 1, prompts[text] + step) for text in order]
                chunks = [Chunk(texts[text][start:stop], start, [], 1, stop, text) for text, start, stop in spans]
                expected = [[each[step : step + 1] for each in whole[text]] for text in order]
                if difference := self._first_difference(_rows(runner, chunks), _stacked(expected)):
                    return difference
        return None

    def packed(self, route: Route, cuts: Sequence[Cut] = (Cut(),)) -> str | None:
        stages = [self.packed_runner(route, cut) for cut in cuts]
        whole = [self._plain(route, text, len(text)) for text in self._texts]
        for step in _PACKED_STEPS:
            chunks = [self._chunk(*each) for each in step]
            expected = _stacked([[each[start:stop] for each in whole[text]] for text, start, stop in step])
            if difference := self._first_difference(_through(stages, chunks), expected):
                return difference
        return None

    def full_step(self, route: Route, context: int) -> str | None:
        """A long prompt with a short one behind it, and then the long one's next token."""
        length, short = min(context, _FULL_STEP), self._chunk(1, 0, 8)
        text, table = np.resize(self._ordinary[0], length).tolist(), list(range(6, _CAPACITY.cache_blocks))
        prompt = Chunk(text[:-1], 0, [table], 1, length - 1, segments=(Segment(length - 1, NO_STATE, 0),))
        token = Chunk(text[-1:], length - 1, [table], 1, length, segments=(Segment(1, 0, 0),))
        runner, whole = self.packed_runner(route, Cut()), self._plain(route, text, 2)
        ours = _stacked([_rows(runner, [prompt, short]), _rows(runner, [token])])
        expected = [[each[:1] for each in whole], self._plain(route, short.tokens, 8), [each[1:] for each in whole]]
        return self._first_difference(ours, _stacked(expected))

    def as_if_long(self, route: Route, tokens: int, context: int) -> str | None:
        """A whole context would take too long to run. No size of the model's is a multiple of `tokens`."""
        if context <= _FULL_STEP:
            return None
        text, table = np.resize(self._ordinary[0], tokens).tolist(), list(range(6, _CAPACITY.cache_blocks))
        chunk, model = Chunk(text, 0, [table], tokens, tokens, segments=(Segment(tokens, NO_STATE, 0),)), self._model()
        runner = self.packed_runner(route, Cut(), model=model)
        with PretendedLength(tokens, context, [model.get_submodule(each.module) for each in route.mixers]):
            ours = _rows(runner, [chunk])
        return self._first_difference(ours, self._plain(route, text, tokens))

    def far_neighbour(self, route: Route, position: int) -> str | None:
        """Whether a sequence's results change beside one that is that long."""
        chunk, far = self._chunk(0, 0, 8), self._chunk(1, 0, 1)._replace(outputs=0)
        beside = _rows(self.packed_runner(route, Cut(), last_position=position), [chunk, far])
        return self._first_difference(beside, self._plain(route, chunk.tokens, 8))

    def packed_runner(self, route: Route, cut: Cut, last_position: int | None = None, model: Any = None) -> ModelRunner:
        model = self._model() if model is None else model
        withheld = cut.withheld(model)
        replace_tensors(model, lambda name, t: missing(t.shape, t.dtype, "cpu") if name in withheld else t)
        forward = PackedForward(model, route, cut, range(self._vocabulary), "cpu", in_turn)
        backend = ReferenceBackend("cpu", "float32", _CAPACITY, Single(), torch.get_num_threads())
        forward.without_cache([0])
        forward.attention.allocate(backend, CacheGroups(), "float32")

        def run(ops: Any) -> Tensor:
            if last_position is not None:
                ops.positions = partial(torch.cat, [ops.positions()[:-1], torch.tensor([last_position])])
            return run_module(forward, ops)

        return PackedRunner(forward, backend.prepare(run))

    def _chunk(self, text: int, start: int, stop: int) -> Chunk:
        """Each text has the slot of its number. The first leaves a snapshot in one more."""
        segments = [Segment(stop - start, text if start else NO_STATE, text)]
        if (text, start) == (0, 0) and stop > BLOCK_TOKENS:
            segments = [Segment(BLOCK_TOKENS, NO_STATE, 3), Segment(stop - BLOCK_TOKENS, 3, 0)]
        elif text == 2:
            segments = [Segment(stop - start, 3, text)]
        tokens = self._texts[text][start:stop]
        return Chunk(tokens, start, [_TABLES[text]], len(tokens), stop, text, segments=tuple(segments))

    def _plain(self, route: Route, text: list[int], outputs: int, prompt: int = 1) -> Rows:
        uncached = replace(route, cache_field=None)
        runner = OwnCacheRunner(self._plain_model, uncached, range(self._vocabulary), "cpu", Single(), in_turn)
        runner.open_request(0, text[:prompt], None)
        return _rows(runner, [Chunk(text, 0, [], outputs)])

    @cached_property
    def _plain_model(self) -> Any:
        return self._model()

    def _model(self) -> Any:
        model = copy_structure(self._stand_in)
        _keep_tokens_apart(model, self._of_decoder)
        for layer in self._skipped:
            model.get_submodule(layer.module).forward = partial(_pass_on, layer.outputs)
        return model

    def _first_difference(self, ours: Rows, expected: Rows) -> str | None:
        for name, own, theirs in zip(self._names, ours, expected, strict=True):
            own, theirs = (np.nan_to_num(each, nan=np.nan, posinf=0, neginf=0).astype(float) for each in (own, theirs))
            if (name and name not in self._of_decoder) or not own.size:
                continue
            errors = np.linalg.norm(own - theirs, axis=1) if own.shape == theirs.shape else np.inf
            if not (errors <= _TOLERANCE * np.linalg.norm(theirs, axis=1)).all():
                return f"{pattern_of(name)} gives other values" if name else "its logits differ"
        return None


def _pass_on(outputs: int, /, *args: Any, **kwargs: Any) -> Any:
    hidden = args[0] if args else kwargs["hidden_states"]
    return (hidden, *[None] * (outputs - 1)) if outputs else hidden


def _pause(lockstep: Lockstep, *_hook_arguments: Any) -> None:
    lockstep.together(None, torch.clone, torch.zeros(1))


def _keep_tokens_apart(model: nn.Module, layers: Sequence[str]) -> None:
    """Over many random layers, tokens become alike or rounding grows. So each layer's input gets the token's noise."""
    given = threading.local()

    def note(_model: nn.Module, _args: Any, kwargs: Any) -> None:
        given.ids = kwargs.get("decoder_input_ids", kwargs.get("input_ids"))

    def refresh(name: str, _layer: nn.Module, args: Any, kwargs: Any) -> Any:
        hidden, ids = args[0] if args else kwargs.get("hidden_states"), getattr(given, "ids", None)
        if ids is None or not isinstance(hidden, Tensor) or hidden.shape[:2] != ids.shape:
            return None
        own = torch.stack([noise(hidden.shape[2:], name, token) for token in ids[0].tolist()])
        hidden = own + hidden / (2 * hidden.square().mean(-1, keepdim=True).sqrt() + 1e-12)
        return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})

    model.register_forward_pre_hook(note, with_kwargs=True)
    for name in layers:
        model.get_submodule(name).register_forward_pre_hook(partial(refresh, name), with_kwargs=True)


def special_ids(config: Any, vocabulary: int) -> list[int]:
    values = (
        value for each in (config.get_text_config(), config) for name, value in vars(each).items() if "token_i" in name
    )
    return sorted({each for each in values if type(each) is int and 0 <= each < vocabulary})


def _rows(runner: ModelRunner, chunks: Sequence[Chunk]) -> Rows:
    result = runner.run(chunks, capturing=True)
    assert isinstance(result, Logits)
    for error in runner.take_errors().values():
        raise error.__cause__ or error
    return [*result.states, result.values]


def _through(stages: Sequence[ModelRunner], chunks: Sequence[Chunk]) -> Rows:
    states: Rows = []
    for stage in stages[:-1]:
        *captured, rows, _ = _rows(stage, chunks)
        states += captured
        parts = np.split(rows, np.cumsum([len(each.tokens) for each in chunks])[:-1])
        chunks = [each._replace(vectors=own) for each, own in zip(chunks, parts, strict=True)]
    return states + _rows(stages[-1], chunks)


def _stacked(by_chunk: Sequence[Rows]) -> Rows:
    return [np.concatenate(parts) for parts in zip(*by_chunk, strict=True)]
