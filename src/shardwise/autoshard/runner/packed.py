"""A model's own forward on the packed tokens of a step."""

import contextlib
import inspect
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.autoshard.modules.outputs import tensors_in
from shardwise.autoshard.modules.stage import Ended
from shardwise.autoshard.runner.layer_outputs import LayerOutputs
from shardwise.autoshard.runner.mixers import MixerStates, RunAll, empty_cache
from shardwise.autoshard.runner.paged_attention import PagedAttention
from shardwise.autoshard.runner.route import Layer, Route
from shardwise.autoshard.runner.stage import Cut
from shardwise.backends.interface import NO_STATE, Chunk, Segment
from shardwise.backends.model_runner import Logits, ModelRunner
from shardwise.backends.sampling import LogitScanner, Pick, Samples
from shardwise.backends.tensor_kernels import StepOperations


class PackedForward:
    """A `ModuleForward`. Its hooks do nothing outside a step, so the model can still be called as usual."""

    def __init__(self, model: Any, route: Route, cut: Cut, vocab_range: range, device: str, run_all: RunAll) -> None:
        self._model, self._vocab_range, self._device, self._cut = model, vocab_range, device, cut
        self._ops: StepOperations | None = None
        self._result: Tensor | None = None
        self._has_outputs, self._is_capturing, self._outputs = True, False, LayerOutputs()
        parameters = inspect.signature(model.forward).parameters
        self._takes_positions = "position_ids" in parameters
        self._head = None if route.head is None else model.get_submodule(route.head)
        self._ends_with_head = route.ends_with_head
        own = cut.own(each.module for each in route.attention)
        self.attention = PagedAttention(model, {number: route.attention[number] for number in own})
        self._cut_out(route.layers)
        empty = route.mixers and empty_cache(model, (route.layers or route.mixers)[0].module, device)
        mixers = (each for each in route.mixers if cut.runs(each.module))
        self._mixers = [MixerStates(model.get_submodule(each.module), each, empty, run_all) for each in mixers]

    def begin(self, chunks: Sequence[Chunk], capturing: bool) -> None:
        self._has_outputs, self._is_capturing = any(chunk.outputs for chunk in chunks), capturing
        for mixer in self._mixers:
            mixer.chunks = chunks

    def without_cache(self, tokens: list[int]) -> None:
        """Before the KV cache is made, which takes its shapes from this run. Attention gives zeros."""
        self.begin([first_chunk(tokens, 1)], capturing=False)
        with torch.no_grad():
            self(_WithoutCache(torch.tensor(tokens, device=self._device)))

    def __call__(self, ops: StepOperations) -> Tensor:
        ids = ops.token_ids()[None]
        positions = {"position_ids": ops.positions()[None]} if self._takes_positions else {}
        self._ops = ops
        with contextlib.ExitStack() as stack, self.attention.on(ops):
            names = stack.enter_context(self._outputs.watching(self._model)) if self._is_capturing else []
            if self._head is not None:
                stack.enter_context(self._head.register_forward_pre_hook(self._before_head, prepend=True))
            try:
                logits = self._model(input_ids=ids, use_cache=False, return_dict=True, **positions).logits[0]
            except Ended:
                logits, self._result = self._result, None
            else:
                logits = logits if self._head is not None else ops.keep_outputs(logits)
                logits = logits[:, self._vocab_range.start : self._vocab_range.stop]
            finally:
                self._ops = None
        captured = self._outputs.take()
        for name in (each for each in names if self._captures(each)):
            ops.capture(captured.get(name, ids.new_zeros(ids.shape[1], 0, dtype=torch.float32)))
        return logits  # type: ignore[no-any-return]

    def end_with(self, own_logits: Tensor) -> None:
        """Called with a rank's part of the head's output. If those are the logits, the others' are not needed."""
        if self._ops is not None and self._ends_with_head and own_logits.shape[-1] == len(self._vocab_range):
            self._end(own_logits[0])

    def _captures(self, layer: str) -> bool:
        """Those that are in no stage's list go with the first."""
        return layer in self._cut.layers or (not self._cut.earlier and layer not in self._cut.later)

    def _end(self, result: Tensor) -> None:
        self._result = result
        raise Ended

    def _before_head(self, _head: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        assert self._ops is not None
        if not self._has_outputs:
            self._end(args[0].new_empty(0, len(self._vocab_range)))
        [rows] = args[0]
        return self._ops.keep_outputs(rows)[None], *args[1:]

    def _cut_out(self, layers: Sequence[Layer]) -> None:
        cut, model = self._cut, self._model
        if cut.earlier:
            last, dtype = layers[len(cut.earlier) - 1], model.dtype
            for layer in layers[: len(cut.earlier)]:
                model.get_submodule(layer.module).forward = partial(self._handed_over, last, layer.outputs, dtype)
            for table in (model.get_submodule(name) for name in cut.spared):
                if table is not self._head:
                    table.forward = partial(_zeros, table.weight.shape[1], dtype)
        if cut.later:
            model.get_submodule(cut.layers[-1]).register_forward_hook(self._hand_over)

    def _handed_over(self, last: Layer, outputs: int, dtype: torch.dtype, /, *_args: Any, **_kwargs: Any) -> Any:
        assert self._ops is not None
        hidden = self._ops.given(math.prod(last.token_shape)).to(dtype).view(1, -1, *last.token_shape)
        return (hidden, *[None] * (outputs - 1)) if outputs else hidden

    def _hand_over(self, _layer: nn.Module, _args: Any, output: Any) -> None:
        assert self._ops is not None
        [hidden] = next(tensors_in(output))
        self._ops.share(hidden.flatten(1))
        self._end(self._ops.keep_outputs(hidden.new_empty(len(hidden), 0)))


class PackedRunner(ModelRunner):
    """Around a backend's runner of that forward, which also has to know the chunks."""

    def __init__(self, forward: PackedForward, runner: ModelRunner) -> None:
        self._forward, self._runner, self.sampler = forward, runner, runner.sampler

    def scanner(self, vocab_range: range) -> LogitScanner | None:
        return self._runner.scanner(vocab_range)

    def run(self, chunks: Sequence[Chunk], capturing: bool = False, picks: Sequence[Pick] = ()) -> Logits | Samples:
        self._forward.begin(chunks, capturing)
        return self._runner.run(chunks, capturing, picks)


def first_chunk(tokens: list[int], tables: int) -> Chunk:
    """In the first block and the first slot."""
    return Chunk(tokens, 0, [[0]] * tables, len(tokens), len(tokens), segments=(Segment(len(tokens), NO_STATE, 0),))


def _zeros(width: int, dtype: torch.dtype, ids: Tensor) -> Tensor:
    return ids.new_zeros(*ids.shape, width, dtype=dtype)


class _WithoutCache:
    def __init__(self, ids: Tensor) -> None:
        self._ids = ids

    def token_ids(self) -> Tensor:
        return self._ids

    def positions(self) -> Tensor:
        return self._ids.new_tensor(range(len(self._ids)))  # the check takes any arange for the model's own count

    def given(self, width: int) -> Tensor:
        return self._ids.new_zeros(len(self._ids), width, dtype=torch.float32)

    def keep_outputs(self, x: Tensor) -> Tensor:
        return x

    def attend(self, qkv: Tensor, attention: Any) -> Tensor:
        raise AssertionError("the attention has no cache yet")

    def capture(self, x: Tensor) -> None:
        pass

    share = capture
