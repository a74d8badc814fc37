"""A run's settings, checked before anything is fetched or started."""

import math
from dataclasses import dataclass, replace
from typing import Any

from shardwise.config import MAX_RANKS, Options
from shardwise.errors import InvalidArgument, check_choice, check_integer, check_number, check_positive
from shardwise.frontend.chat.template import read_template
from shardwise.sharding.modes import sides_of


@dataclass(kw_only=True)
class Recipe:
    """What decides the result, so a resumed run must keep it. Each field has the name of its flag."""

    lora: bool
    lora_rank: int | None
    batch_size: int
    epochs: float | None
    steps: int | None
    learning_rate: float | None
    warmup_steps: int | None
    max_grad_norm: float
    max_length: int | None
    seed: int
    chat_template: str | None
    mixed_precision: Any  # "bf16" or None
    dtype: str

    def __post_init__(self) -> None:
        if self.epochs is not None and self.steps is not None:
            raise InvalidArgument(f"--epochs {self.epochs:g} and --steps {self.steps} both set the length. Give one.")
        if self.lora_rank is not None and not self.lora:
            raise InvalidArgument(f"--lora-rank {self.lora_rank} is for an adapter. Add --lora, or leave it out.")
        if self.chat_template is not None:
            self.chat_template = read_template(self.chat_template)
        if self.steps is None:
            self.epochs = check_positive("--epochs", 1 if self.epochs is None else self.epochs)
        if self.lora and self.lora_rank is None:
            self.lora_rank = 16
        self.learning_rate = check_positive("--learning-rate", self.peak_rate)
        check_number("--max-grad-norm", self.max_grad_norm, 0)
        check_integer("--seed", self.seed, 0, 2**63 - 1)
        _check_counts(self, batch_size=1, steps=1, warmup_steps=0, max_length=2, lora_rank=1)
        if self.mixed_precision is not None:
            check_choice("--mixed-precision", self.mixed_precision, ["bf16"])
        self.dtype = Options(dtype=self.dtype).dtype
        check_choice("--dtype", self.dtype, ["float32", "bfloat16"])
        if self.dtype == "bfloat16" and not self.lora:
            raise InvalidArgument(
                "--dtype bfloat16 needs --lora, since most updates are too small to change a bfloat16 weight. "
                "For speed, give --mixed-precision bf16."
            )

    @property
    def peak_rate(self) -> float:
        return (2e-4 if self.lora else 2e-5) if self.learning_rate is None else self.learning_rate

    def length_for(self, context: int | None) -> int:
        if self.max_length and context and self.max_length > context:
            raise InvalidArgument(f"--max-length is {self.max_length}, but the model takes {context} tokens. Lower it.")
        return self.max_length or min(2048, context or 2048)

    def schedule_for(self, lines: int) -> tuple[int, int]:
        """The steps of the warm-up, and all steps."""
        # Rounded first, since 1.1 * 50 is a little over 55.
        steps = self.steps or max(1, math.ceil(round((self.epochs or 1) * math.ceil(lines / self.batch_size), 6)))
        warmup = steps // 20 if self.warmup_steps is None else self.warmup_steps
        if warmup >= steps:
            raise InvalidArgument(f"--warmup-steps is {warmup}, but the whole run has {steps} steps. Lower it.")
        return warmup, steps


@dataclass(frozen=True, kw_only=True)
class Execution:
    """How the work is spread and saved. It changes the result only by rounding."""

    tp: int | None
    mode: Any
    depth: int | None
    pp: int
    dp: int
    zero: int
    micro_batch_size: int | None
    activation_checkpointing: bool
    sequence_parallel: bool
    save_steps: int
    devices: str | list[str] = "auto"
    threads: int | None = None
    all_reduce: str = "auto"

    def __post_init__(self) -> None:
        _check_counts(self, tp=1, pp=1, dp=1, micro_batch_size=1, save_steps=1)
        check_integer("--zero", self.zero, 0, 3)

    def on(self, running_ranks: int | None) -> "Execution":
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
        unit = sides_of(tp, self.mode, self.depth).rows
        if (size := self.micro_batch_size or max(2, unit)) % unit:
            raise InvalidArgument(
                f"--micro-batch-size is {size}, but --mode {self.mode} takes {unit}, {2 * unit}, {3 * unit}, ... rows."
            )
        return replace(settled, micro_batch_size=size)

    @property
    def ranks(self) -> int:
        return (self.tp or 1) * self.pp * self.dp

    @property
    def mesh_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("tp", "mode", "depth", "pp", "dp")}


def flag_of(field: str) -> str:
    return "--" + field.replace("_", "-")


def _check_counts(settings: object, **least: int) -> None:
    for name, low in least.items():
        if (value := getattr(settings, name)) is not None:
            check_integer(flag_of(name), value, low)
