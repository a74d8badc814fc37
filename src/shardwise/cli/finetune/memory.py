"""Estimating each rank's peak memory in a run, from the model's plan."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from shardwise.autoshard.modules.matrices import find_matrices
from shardwise.autoshard.modules.stage import Stages
from shardwise.autoshard.worker.mesh.setup import LARGE_QUANTIZED_BYTES
from shardwise.cli.finetune.job import FinetuneJob, FinetuneRequest
from shardwise.cli.finetune.micro_batches import micro_batch_tokens
from shardwise.cli.finetune.skeleton import adapted_layers, planner_for
from shardwise.nn.chunked_loss import tokens_in_a_chunk
from shardwise.sharding.modes import grid_shape
from shardwise.tensors.module_tree import repeated_layers

_PROCESS_BYTES = 500_000_000  # Python with torch, transformers and peft
_INNER_VALUES = 4 / 3  # saved for each inner unit of a layer's matrices: a gated MLP has three, and saves four
_STREAM_VALUES = 6  # each of a layer's two norms saves its input, the normalized input and its output
_GAPS = 0.5  # of the activations: an allocator cannot reuse all that was freed between the tensors that stay
_LOGIT_COPIES = 4  # the logits, their softmax, and the gradient of each


class RankMemory(NamedTuple):
    """In bytes."""

    weights: float
    gradients: float
    optimizer: float
    activations: float  # with other temporary tensors
    process: float = _PROCESS_BYTES


def tokens_in_a_pass(job: FinetuneJob) -> int:
    """In the largest micro-batch that the data can make."""
    hparams, execution, lengths = job.request.hparams, job.request.execution, job.tokens.lengths()
    longest, rows = int(lengths.max()), grid_shape(execution.tp or 1, execution.mode, execution.depth).rows
    in_step = min(int(lengths.sum()), hparams.batch_size * (job.schedule.max_length if hparams.packing else longest))
    if size := execution.micro_batch_size or (max(2, rows) if rows > 1 else None):
        most = longest * max(1, size // (1 + job.tokens.is_preference))
    else:
        most = micro_batch_tokens(job.request)
    return max(longest * rows, min(most, in_step // execution.dp))


def estimate_memory(request: FinetuneRequest, tokens: int) -> list[RankMemory]:
    """For each rank."""
    execution, layout = request.execution, _Layout(request)
    heads = [rank % layout.grid.heads for rank in range(execution.tp or 1)]
    return [layout.memory(stage, head, tokens) for stage in range(execution.pp) for head in heads] * execution.dp


class _Layout:
    def __init__(self, request: FinetuneRequest) -> None:
        self._hparams, self._execution = hparams, execution = request.hparams, request.execution
        planner = planner_for(request.model, request.loading | hparams.load_options)
        self.grid = grid_shape(execution.tp or 1, execution.mode, execution.depth)
        model: Any = planner.module
        self._plan = planner.plan(self.grid.heads)
        self._stages = planner.stages(execution.pp) if execution.pp > 1 else Stages([[*repeated_layers(model)]], {})
        self._config, self._uses = model.config.get_text_config(), find_matrices(model)
        self._parameters = [name for name, _ in model.named_parameters()]
        self._adapted = {f"{path}.weight" for path in adapted_layers(model, hparams.lora_targets) if hparams.lora}

    def memory(self, stage: int, head: int, tokens: int) -> RankMemory:
        execution = self._execution
        held = [name for name in self._parameters if stage in self._stages.holders.get(name, [stage])]
        layers = [[name for name in held if name.startswith(f"{path}.")] for path in self._stages.layers[stage]]
        rest = set(held).difference(*layers)
        weights, trained = self._weight_bytes(held, head), self._trained_bytes(held, head)
        zero, dp = execution.zero * (execution.dp > 1), execution.dp
        gradients, optimizer = trained, 2 * trained / (dp if zero else 1)
        if zero > 1:  # a rank keeps a shard of each, and whole copies of those in use
            layer = max(layers, key=lambda names: self._weight_bytes(names, head))
            gathered = weights if zero == 2 else self._weight_bytes([*rest, *layer, *layer], head)
            weights, gradients = (
                weights / dp + gathered,
                trained / dp + self._trained_bytes([*rest, *layer, *layer], head),
            )
        saved = [tokens * self._saved_bytes(names, head) + self._cast_bytes(names, head) for names in layers]
        passes = execution.pp - stage  # that wait for their backward pass
        kept = made = passes * sum(saved)
        if execution.activation_checkpointing:
            kept = passes * len(layers) * tokens * self._stream_bytes + max(saved)
        # A gradient is computed apart and then added, and an optimizer may have a temporary of a weight's size.
        temporary = 2 * max(self._trained_bytes([name], head) for name in held)
        if stage == execution.pp - 1:
            chunk = min(tokens, tokens_in_a_chunk(self._config.vocab_size, self.grid.ranks, not self._hparams.lora))
            temporary += _LOGIT_COPIES * 4 * chunk * self._config.vocab_size / self.grid.ranks
        gaps = _GAPS * (temporary + (made if self._uses_heap(held, head) else kept))
        return RankMemory(weights, gradients, optimizer, kept + temporary + gaps)

    def _uses_heap(self, held: list[str], head: int) -> bool:
        """There, even the activations that checkpointing frees leave gaps."""
        quantized = self._weight_bytes([name for name in held if self._plan.weights[name].quantization], head)
        on_cpus = not torch.cuda.is_available() or "cpu" in self._execution.devices
        return on_cpus and quantized <= LARGE_QUANTIZED_BYTES

    def _weight_bytes(self, names: Iterable[str], head: int) -> float:
        names = list(names)
        stored = (
            self._plan.weights[name].bytes_of(self._plan.tensor(name).selection(head)) / self._blocks(name)
            for name in names
        )
        return sum(stored) + self._hparams.lora * self._trained_bytes(names, head)

    def _trained_bytes(self, names: Iterable[str], head: int) -> float:
        """They are always float32."""
        if rank := self._hparams.lora_rank:
            return 4 * rank * sum(sum(self._shape(name, head)) for name in names if name in self._adapted)
        return 4 * sum(math.prod(self._shape(name, head)) / self._blocks(name) for name in names)

    def _saved_bytes(self, names: list[str], head: int) -> float:
        """What a layer saves of each token for its backward pass."""
        inner = inputs = 0.0
        for name in (name for name in names if name in self._uses):
            *experts, rows, columns = self._shape(name, head)
            inner += rows * columns / self._config.hidden_size * (self._active_experts if experts else 1)
            inputs += (rows if self._uses[name].is_transposed else columns) * (name in self._adapted)
        size = 2 if self._is_16_bit else 4
        copies = inputs * 4 * (self._hparams.dtype != "float32")  # each adapter takes its input in float32
        return (_INNER_VALUES * inner * size + copies) / self.grid.rows + _STREAM_VALUES * self._stream_bytes

    def _cast_bytes(self, names: list[str], head: int) -> float:
        """Mixed precision saves a 16-bit copy of each float32 matrix."""
        is_cast = self._hparams.mixed_precision and self._hparams.dtype == "float32"
        matrices = (name for name in names if name in self._uses and not self._plan.weights[name].quantization)
        return 2 * sum(math.prod(self._shape(name, head)) / self._blocks(name) for name in matrices if is_cast)

    @property
    def _stream_bytes(self) -> float:
        """Of a token's residual stream, which norms take in float32."""
        is_divided = self._execution.sequence_parallel or self.grid.rows > 1
        return float(4 * self._config.hidden_size / (self.grid.ranks if is_divided else 1))

    @property
    def _is_16_bit(self) -> bool:
        return bool(self._hparams.mixed_precision) or self._hparams.dtype != "float32"

    @property
    def _active_experts(self) -> int:
        return getattr(self._config, "num_experts_per_tok", None) or 2

    def _shape(self, name: str, head: int) -> tuple[int, ...]:
        return tuple(self._plan.tensor(name).local_shape(head))

    def _blocks(self, name: str) -> int:
        """Into which a grid cuts the plan's shard."""
        if self.grid.rows == 1 or len(self._plan.weights[name].shape) < 2:
            return 1
        return self.grid.inputs * self.grid.weights * (1 if name in self._plan.splits else self.grid.heads)
