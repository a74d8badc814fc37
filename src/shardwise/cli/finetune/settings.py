"""A run's settings, checked before anything is fetched or started."""

import copy
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from shardwise.config import MAX_RANKS, DeviceOptions, Options
from shardwise.declarations import (
    Group,
    Option,
    check_fields,
    comma_separated,
    integer,
    number,
    one_of,
    positive,
    spelling,
)
from shardwise.errors import InvalidArgument, check_choice, check_integer
from shardwise.frontend.chat.template import read_template
from shardwise.sharding.modes import grid_shape

_SCHEDULERS = ["linear", "cosine", "constant", "constant_with_warmup", "inverse_sqrt"]


@dataclass(kw_only=True)
class Hyperparameters:
    """What decides the result, so a resumed run must keep it. A run's record has each field under its flag."""

    lora: Annotated[bool, Option(Group.TRAINING)] = False
    """Train a LoRA adapter instead of all the weights."""
    lora_rank: Annotated[int | None, Option(Group.TRAINING, integer(1))] = None
    """The rank of the LoRA adapter. Default: 16."""
    lora_alpha: Annotated[float | None, Option(Group.TRAINING, positive())] = None
    """The adapter's update is scaled by this over `lora_rank`. Default: twice `lora_rank`."""
    lora_targets: Annotated[
        list[str] | None, Option(Group.TRAINING, parse=comma_separated(str), metavar="NAME,...")
    ] = None
    """The linear layers to adapt, such as q_proj,v_proj. Default: all-linear, which is all but the output head."""
    rslora: Annotated[bool, Option(Group.TRAINING)] = False
    """Rank-stabilized LoRA: scale the update by `lora_alpha` over the square root of `lora_rank`."""
    dora: Annotated[bool, Option(Group.TRAINING)] = False
    """Weight-decomposed LoRA: also train the length of each output's weights. Steps take longer."""
    batch_size: Annotated[int, Option(Group.TRAINING, integer(1))] = 16
    """The global batch size: lines of data in an optimizer step, over all replicas."""
    packing: Annotated[bool, Option(Group.TRAINING)] = False
    """Make `batch_size` count rows of `max_length` tokens, each filled with whole lines that cannot see each other."""
    epochs: Annotated[float | None, Option(Group.TRAINING, positive())] = None
    """Passes over the data, which may be a fraction. Default: 1."""
    steps: Annotated[int | None, Option(Group.TRAINING, integer(1))] = None
    """Train for this many optimizer steps instead of `epochs`."""
    learning_rate: Annotated[float | None, Option(Group.TRAINING, positive())] = None
    """The peak learning rate. Default: 2e-5, or 1e-6 for preference pairs, and ten times that with `lora`."""
    lr_scheduler: Annotated[str, Option(Group.TRAINING, one_of(_SCHEDULERS), metavar="NAME")] = "linear"
    """How the rate changes after the warm-up: linear or cosine, which end at 0, or constant or inverse_sqrt."""
    warmup_steps: Annotated[int | None, Option(Group.TRAINING, integer(0))] = None
    """Steps of linear warm-up. Default: 5% of all steps, or none for the constant `lr_scheduler`."""
    warmup_ratio: Annotated[float | None, Option(Group.TRAINING, number(0, 1))] = None
    """Warm up for this fraction of all steps instead of `warmup_steps`."""
    weight_decay: Annotated[float, Option(Group.TRAINING, number(0))] = 0.0
    """AdamW's weight decay, which leaves out norms and biases. Default: 0."""
    beta: Annotated[float | None, Option(Group.TRAINING, positive())] = None
    """DPO's beta, for preference pairs. A higher one keeps the model closer to where it began. Default: 0.1."""
    max_grad_norm: Annotated[float, Option(Group.TRAINING, number(0))] = 1.0
    """Clip the gradients to this norm. 0 turns clipping off."""
    max_length: Annotated[int | None, Option(Group.TRAINING, integer(2))] = None
    """Truncate each sequence to this many tokens. Default: 2048, or the model's context length if that is less."""
    seed: Annotated[int, Option(Group.TRAINING, integer(0, 2**63 - 1))] = 0
    """Seeds the shuffling of the data, the choice of held-out lines and LoRA's initial weights. Default: 0."""
    eval_fraction: Annotated[float | None, Option(Group.EVALUATION, positive(1))] = None
    """Hold out this fraction of the lines, such as 0.05, to evaluate on."""
    eval_steps: Annotated[int | None, Option(Group.EVALUATION, integer(1))] = None
    """Evaluate after every this many steps, and after the last. Default: a tenth of all steps."""
    keep_last: Annotated[bool, Option(Group.EVALUATION)] = False
    """Deliver the last step's weights, instead of those with the lowest evaluation loss."""
    chat_template: Annotated[str | None, Option(Group.TRAINING)] = None
    """A chat template to use instead of the model's: a Jinja file, or its text."""
    mixed_precision: Annotated[Any, Option(Group.PRECISION, one_of(["bf16"]), metavar="bf16")] = None
    """Compute in bfloat16, and keep the trained weights in float32."""
    dtype: Annotated[str, Option(Group.PRECISION)] = "float32"
    """The dtype of the model's weights. With `lora` it may be bfloat16."""
    quantize: Annotated[Literal["int8", "int4", "fp8"] | None, Option(Group.PRECISION)] = None
    """Hold the frozen model in int8, int4 or fp8, and train a LoRA adapter on it (QLoRA). It implies `lora`."""

    def __post_init__(self) -> None:
        if self.epochs is not None and self.steps is not None:
            raise InvalidArgument(f"--epochs {self.epochs:g} and --steps {self.steps} both set the length. Give one.")
        if self.warmup_steps is not None and self.warmup_ratio is not None:
            raise InvalidArgument("--warmup-steps and --warmup-ratio both set the warm-up. Give one.")
        self.lora |= self.quantize is not None
        if not self.lora and (flag := self.first_given("lora_rank", "lora_alpha", "lora_targets", "rslora", "dora")):
            raise InvalidArgument(f"{flag} is for an adapter. Add --lora, or leave it out.")
        if self.chat_template is not None:
            self.chat_template = read_template(self.chat_template)
        check_fields(self, spelling)
        if self.steps is None and self.epochs is None:
            self.epochs = 1.0
        if self.lora:
            self.lora_rank = self.lora_rank or 16
            self.lora_alpha = self.lora_alpha or 2 * self.lora_rank
        if self.lora_targets:
            self.lora_targets = None if self.lora_targets == ["all-linear"] else sorted(set(self.lora_targets))
        self.dtype = Options(dtype=self.dtype).dtype
        check_choice("--dtype", self.dtype, ["float32", "bfloat16"])
        if self.dtype == "bfloat16" and not self.lora:
            raise InvalidArgument(
                "--dtype bfloat16 needs --lora, since most updates are too small to change a bfloat16 weight. "
                "For speed, give --mixed-precision bf16."
            )

    @property
    def load_options(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "quantize": self.quantize}

    def first_given(self, *names: str) -> str | None:
        """The flag of the first of these that is neither absent nor off."""
        return next((spelling(name) for name in names if getattr(self, name) not in (None, False)), None)

    def for_data(self, is_preference: bool) -> "Hyperparameters":
        """With the defaults that depend on the kind of data."""
        if self.beta and not is_preference:
            raise InvalidArgument("--beta is for pairs of a chosen and a rejected reply, and the data has none.")
        settled = copy.copy(self)  # making one would read the chat template again
        settled.beta = (self.beta or 0.1) if is_preference else None
        settled.learning_rate = self.learning_rate or ((1e-6, 1e-5) if is_preference else (2e-5, 2e-4))[self.lora]
        return settled

    def length_for(self, context: int | None) -> int:
        if self.max_length and context and self.max_length > context:
            raise InvalidArgument(f"--max-length is {self.max_length}, but the model takes {context} tokens. Lower it.")
        return self.max_length or min(2048, context or 2048)


@dataclass(kw_only=True)
class RunSettings(DeviceOptions):
    """How the work is spread and saved. It changes the result only by rounding."""

    save_steps: Annotated[int, Option(Group.TRAINING, integer(1))] = 100
    """Save a checkpoint after every this many steps."""
    micro_batch_size: Annotated[int | None, Option(Group.TRAINING_MEMORY, integer(1))] = None
    """Sequences in each forward pass of a replica, whose gradients accumulate. Default: what fits in 1,024 tokens,
    or in 512 with `activation_checkpointing`."""
    activation_checkpointing: Annotated[bool | None, Option(Group.TRAINING_MEMORY, flag="on_or_off")] = None
    """Recompute activations in the backward pass (gradient checkpointing). Default: only for a quantized model."""
    sequence_parallel: Annotated[bool, Option(Group.TRAINING_MEMORY)] = False
    """Shard the activations of the norms and the residual stream along the sequence."""
    zero: Annotated[int, Option(Group.TRAINING_MEMORY, integer(0, 3))] = 0
    """The ZeRO stage. Replicas shard the optimizer state at 1, the gradients too at 2, and the weights too at 3."""
    tp: Annotated[int | None, Option(Group.PARALLELISM, integer(1))] = None
    """Tensor-parallel size: how many ranks share every layer. Default: 1."""
    pp: Annotated[int, Option(Group.PARALLELISM, integer(1))] = 1
    """Pipeline stages. Each holds some of the layers, on `tp` ranks."""
    dp: Annotated[int, Option(Group.PARALLELISM, integer(1))] = 1
    """Data-parallel size: replicas of the model, among which each batch is divided."""
    mode: Annotated[Any, Option(Group.PARALLELISM)] = "1d"
    """The kind of tensor parallelism: 1d, or 2d, 2.5d or 3d, which shard the activations too."""
    depth: Annotated[int | None, Option(Group.PARALLELISM)] = None
    """With `mode` 2.5d, the number of square grids of ranks. Default: 2."""

    def __post_init__(self) -> None:
        check_fields(self, spelling)

    def on(self, running_ranks: int | None) -> "RunSettings":
        """With a `tp` that fits the ranks that torchrun started, or else the list of devices."""
        listed = len(self.devices) if isinstance(self.devices, list) else None
        ranks = running_ranks or listed
        settled = replace(self, tp=(tp := self.tp or max(1, (ranks or 1) // (self.pp * self.dp))))
        if ranks and ranks != settled.ranks:
            found = f"torchrun started {ranks}" if running_ranks else f"--devices lists {ranks}"
            given = f"--tp {tp}{f', --pp {self.pp}' * (self.pp > 1)} and --dp {self.dp}"
            raise InvalidArgument(f"{given} need {settled.ranks} ranks, but {found}. Change one.")
        check_integer(f"--tp{' times --pp' * (self.pp > 1)} times --dp", settled.ranks, 1, MAX_RANKS)
        Options(tp=settled.ranks, devices=self.devices, threads=self.threads, all_reduce=self.all_reduce)  # checks them
        unit = grid_shape(tp, self.mode, self.depth).rows
        if (size := self.micro_batch_size or unit) % unit:
            raise InvalidArgument(
                f"--micro-batch-size is {size}, but --mode {self.mode} takes {unit}, {2 * unit}, {3 * unit}, ... rows."
            )
        return settled

    @property
    def ranks(self) -> int:
        return (self.tp or 1) * self.pp * self.dp

    @property
    def mesh_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("tp", "mode", "depth", "pp", "dp")}
