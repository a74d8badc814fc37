"""Every option of `LLM`, `load`, `parallelize` and `plan`, declared once. The commands' flags derive from these.

An option's class tells which entry points take it: see the classes that end in `Arguments`.
"""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from shardwise.backends.platform import Platform
from shardwise.backends.registry import PLATFORMS, platform_of
from shardwise.backends.sparsity import Sparsity
from shardwise.backends.xla.settings import read_buckets
from shardwise.combinations import Limit, refuse
from shardwise.declarations import Check, Group, Option, check_fields, comma_separated, instance_of, integer, positive
from shardwise.errors import InvalidArgument, check_choice, check_integer, check_positive, explained
from shardwise.protocol.draft_tree import read_shape
from shardwise.sharding.grid import Grid
from shardwise.tensors.dtypes import MODEL_DTYPES, dtype_name

if TYPE_CHECKING:
    import torch

    from shardwise.distributed.mesh import Mesh
    from shardwise.sharding.plan import Plan

MAX_RANKS = 256
MAX_THREADS = 1024
CacheSplit = Literal["auto", "heads", "positions"]
_DTYPE_NAMES = {"fp32": "float32", "float": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}


def _dtype(*others: str) -> Check:
    def check(name: str, dtype: object) -> Any:
        spelled = dtype_name(dtype or "auto")
        return check_choice(name, _DTYPE_NAMES.get(spelled, spelled), ("auto", *others, *MODEL_DTYPES))

    return check


def _check_tp(_: str, tp: object) -> int | str:
    return "auto" if tp == "auto" else check_integer('tp, unless it is "auto",', tp, 1, MAX_RANKS)


def _check_shares(_: str, shares: Any) -> list[float]:
    with explained("shares must be a list of numbers", InvalidArgument):
        return [check_positive("Each of shares", share) for share in shares]


def _check_adapters(_: str, adapters: object) -> dict[str, str | os.PathLike[str]] | None:
    if not isinstance(adapters, Mapping) or not all(
        isinstance(name, str) and name and isinstance(place, str | os.PathLike) for name, place in adapters.items()
    ):
        raise InvalidArgument(
            f'adapters must map names to Hub names or folders, such as {{"sql": "owner/sql-lora"}}, not {adapters!r}.'
        )
    return dict(adapters) or None


def _check_devices(_: str, devices: Any) -> str | list[str]:
    is_list = isinstance(devices, list | tuple)
    names = list(map(str, devices if is_list else [devices]))
    for name in names:
        if not any(each.has_device(name) for each in PLATFORMS.values()) and (is_list or name != "auto"):
            raise InvalidArgument(
                f'devices must be "auto", "cpu", "cuda", "xla" or a list such as ["cuda:0", "cuda:1"], not {name!r}.'
            )
    return names if is_list else names[0]


def _check_backend(name: str, backend: object) -> Any:
    return check_choice(name, backend, ("auto", *PLATFORMS))


def _parse_tp(text: str) -> int | str:
    return text if text == "auto" else int(text)


def _parse_devices(text: str) -> str | list[str]:
    return comma_separated(str)(text) if "," in text else text


@dataclass(kw_only=True)
class SplitOptions:
    tp: Annotated[int | Literal["auto"], Option(Group.PARALLELISM, _check_tp, _parse_tp, "N")] = "auto"
    """Tensor-parallel size: how many ranks (one process on each device) share every layer. Any number works.
    "auto" is one for each NUMA node on CPUs, or the fewest GPUs that hold the model.

    There may be 256 ranks in all.
    """
    shares: Annotated[
        Sequence[float] | None, Option(Group.PARALLELISM, _check_shares, comma_separated(float), "X,Y")
    ] = None
    """The relative size of each rank's shard, for unequal devices: 3 and 1 give the first rank three quarters.

    By default they follow the free memory of unequal GPUs, or the cores and memory of unequal CPU ranks on one host.
    On a cluster of CPU hosts, they follow each host's measured memory bandwidth.
    If you give shares on CPUs, the cores of each NUMA node are divided likewise.
    """


@dataclass(kw_only=True)
class DeviceOptions:
    devices: Annotated["str | Sequence[str | torch.device]", Option(Group.DEVICES, _check_devices, _parse_devices)] = (
        "auto"
    )
    """Where to run: "cpu", "cuda", "xla", or a list with one device for each rank (as a flag, cuda:0,cuda:1).
    "auto" uses GPUs if there are any and the model fits on them.

    With `backend="cpu"`, "auto" is the CPU.
    """
    threads: Annotated[int | None, Option(Group.DEVICES, integer(1, MAX_THREADS))] = None
    """CPU threads for each rank. By default the ranks divide the cores.

    Those are the physical cores of the affinity mask, or the container's CPU quota if that is less.
    """
    all_reduce: Annotated[Literal["auto", "nccl", "symmetric", "host"], Option(Group.DEVICES)] = "auto"
    """How GPUs all-reduce: "nccl", which "auto" tries first, "symmetric" for PyTorch's symmetric memory, or "host"
    for host memory."""


@dataclass(kw_only=True)
class RunOptions(DeviceOptions):
    timeout: Annotated[float, Option(Group.DEVICES, positive())] = 120
    """Seconds without progress after which a rank counts as stuck, and the call fails.

    While the weights load, it is at least 60.
    """
    dump_programs: Annotated[
        str | os.PathLike[str] | None, Option(Group.XLA, instance_of(str | os.PathLike, "a folder"), metavar="FOLDER")
    ] = None
    """A folder to write the text of each compiled program to."""


@dataclass(kw_only=True)
class PrecisionOptions:
    dtype: Annotated["str | torch.dtype", Option(Group.PRECISION, _dtype())] = "auto"
    """The dtype of the weights: "float32", "bfloat16" or "float16". "auto" is the checkpoint's.

    As in transformers, that is the one that config.json states, or else that of the stored tensors.
    """
    quantize: Annotated[Literal["int8", "int4", "fp8"] | None, Option(Group.PRECISION)] = None
    """Quantize the weights to "int8", "int4" or "fp8" while they load, to save memory and to decode faster."""


@dataclass(kw_only=True)
class HubOptions:
    config_overrides: Annotated[
        Mapping[str, Any] | None, Option(Group.MODEL, instance_of(Mapping, "a dict"), json.loads, "JSON")
    ] = None
    """Values that replace those in config.json, such as `{"num_hidden_layers": 2}`.

    In a vision-language model they apply to the text model. A part such as `{"vision_config": {"depth": 2}}` changes
    only the values that it names.
    """
    revision: Annotated[str | None, Option(Group.HUB)] = None
    """The branch, tag or commit of the model's repository."""
    subfolder: Annotated[str | None, Option(Group.HUB, instance_of(str, "a string"))] = None
    """The folder inside the repository that holds the model."""
    token: Annotated[str | bool | None, Option(Group.HUB)] = None
    """An access token, for gated or private models. Setting HF_TOKEN instead keeps it out of the process list."""
    cache_dir: Annotated[str | os.PathLike[str] | None, Option(Group.HUB, metavar="FOLDER")] = None
    """Where downloads are kept. By default, the Hugging Face cache."""
    trust_remote_code: Annotated[bool, Option(Group.HUB)] = False
    """Allow Python code that comes with the model or its tokenizer to run."""


@dataclass(kw_only=True)
class WeightOptions(PrecisionOptions, HubOptions):
    adapter: Annotated[str | os.PathLike[str] | None, Option(Group.MODEL)] = None
    """The Hub name or folder of a PEFT adapter, such as a LoRA. It is merged into the weights, unless the
    checkpoint is quantized and can run it unmerged.

    `load` with `mesh` keeps a LoRA unmerged and trainable.
    """
    random_weights: Annotated[bool, Option(Group.MODEL)] = False
    """Use seeded random weights and download none, to try a model's speed and memory.

    They are the same at any number of ranks.
    """


@dataclass(kw_only=True)
class CheckpointOptions(WeightOptions):
    tokenizer: Annotated[Any, Option(Group.MODEL)] = None
    """The Hub name or folder of a tokenizer to use in place of the model's.

    In Python it may also be a transformers tokenizer.
    """


@dataclass(kw_only=True)
class LLMOptions(RunOptions, CheckpointOptions, SplitOptions):
    adapters: Annotated[
        Mapping[str, str | os.PathLike[str]] | None, Option(Group.MODEL, _check_adapters, flag=None)
    ] = None
    """LoRA adapters among which each request can choose, such as `{"sql": "owner/sql-lora"}`.

    They stay apart from the weights, so these may be quantized, and one batch can mix them.
    """
    pp: Annotated[int, Option(Group.PARALLELISM, integer(1, MAX_RANKS))] = 1
    """Pipeline stages. Each holds some of the layers, on `tp` ranks."""
    dp: Annotated[int, Option(Group.PARALLELISM, integer(1, MAX_RANKS))] = 1
    """Replicas of the whole model, among which requests are divided."""
    cluster: Annotated[Literal["ray", "torchrun"] | None, Option(Group.PARALLELISM)] = None
    """Run on several hosts: "ray" uses those of a Ray cluster, and "torchrun" those that torchrun started."""
    expert_parallel: Annotated[bool, Option(Group.PARALLELISM)] = False
    """In a mixture of experts, give each rank whole experts instead of a shard of each."""
    backend: Annotated[str, Option(Group.DEVICES, _check_backend)] = "auto"
    """Which kernels run: "cpu" (C++), "cuda" (Triton), "xla" (JAX) or "reference" (plain PyTorch, slow).
    "auto" follows `devices`."""
    task: Annotated[Literal["auto", "generate", "embed", "score", "classify"], Option(Group.MODEL)] = "auto"
    """What the model is for: "generate", "embed", "score" or "classify". "auto" finds that from the checkpoint."""

    model_impl: Annotated[Literal["auto", "transformers"], Option(Group.MODEL)] = "auto"
    """With "transformers", the model runs on transformers' code even if its family has an optimized implementation."""
    kv_dtype: Annotated["str | torch.dtype", Option(Group.PRECISION, _dtype("int8", "fp8"))] = "auto"
    """The dtype of the KV cache: "int8", "fp8", or any that `dtype` takes. "auto" is the same as `dtype`."""
    max_context: Annotated[int | None, Option(Group.MEMORY, integer(2, 2**24))] = None
    """The most tokens in a prompt and its output together. By default, the model's limit.

    If the KV cache holds fewer, it shrinks to that with a warning. `llm.max_context` has the result.
    """
    kv_cache_tokens: Annotated[int | None, Option(Group.MEMORY, integer(1, 2**28))] = None
    """The size of the KV cache that all requests share, in tokens.

    By default it is 65,536 (524,288 on GPUs) or one context if that is more, and shrinks to fit the memory.
    It is rounded up to whole blocks.
    On CPUs it takes memory only as it fills. Finished texts stay in it, for prompts with the same prefix.
    """
    state_slots: Annotated[int | None, Option(Group.MEMORY, integer(2, 2**16))] = None
    """For a model with recurrent layers, how many states are kept: one for each running sequence, and snapshots.

    Up to seven eighths of them can run at once. The others are snapshots, which prompts with the same prefix start
    from. By default there are 128 to 1,024 (twice that on GPUs), and fewer if memory is short.
    On CPUs they take memory only once they are used.
    """
    memory_fraction: Annotated[float, Option(Group.MEMORY, positive(1))] = 0.9
    """The fraction of the free memory that the weights and the KV cache may take.

    A container's memory limit counts.
    """
    cache_split: Annotated[CacheSplit, Option(Group.MEMORY)] = "auto"
    """Shard the KV cache by "heads" or by "positions". "auto" may use positions if ranks outnumber KV heads."""
    attention: Annotated[Mapping[str, int] | None, Option(Group.MEMORY, parse=json.loads, metavar="JSON")] = None
    """A sparse attention pattern, such as `{"window": 512, "global_tokens": 4}`. It changes the model's answers."""
    draft: Annotated[str | os.PathLike[str] | None, Option(Group.SPECULATION)] = None
    """Turn on speculative decoding, with draft tokens from "ngram" (repeats in the text so far), from "mtp" (the
    checkpoint's own multi-token prediction layer), or from the Hub name or folder of a smaller model or an EAGLE head.
    The output stays the same."""
    draft_tokens: Annotated[
        int | Mapping[Any, Sequence[int]] | None, Option(Group.SPECULATION, parse=json.loads, metavar="JSON")
    ] = None
    """The most draft tokens in a step, or a tree of them as a mapping from each node to its children.
    By default 10 for "ngram", or else 5."""
    buckets: Annotated[
        Mapping[str, Sequence[int]] | None, Option(Group.XLA, lambda _, given: read_buckets(given), json.loads, "JSON")
    ] = None
    """The sizes to compile programs for, such as `{"context": [256, 2048], "batch": [1, 8]}`."""
    warmup: Annotated[bool, Option(Group.XLA)] = False
    """Compile the programs for all `buckets` at the start, so that no request waits for one."""

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(kw_only=True)
class ProbeOptions:
    example_inputs: Annotated[Any, Option(Group.PLAN)] = None
    """Inputs to run the model on, to find out how it can be sharded. By default they are made from the config.

    Give a dict of keywords, a tuple of arguments, one tensor, a function that calls the model
    (`lambda model: model.encode(x)`), or a list of dicts, tuples and functions for several calls.
    """


@dataclass(kw_only=True)
class ModuleOptions(ProbeOptions, RunOptions, PrecisionOptions, SplitOptions):
    plan: Annotated["Plan | Mapping[str, Any] | str | os.PathLike[str] | None", Option(Group.PLAN)] = None
    """A `Plan`, its JSON or the path of that, to use instead of finding one. It also sets `tp`."""
    mesh: Annotated["Mesh | None", Option(Group.PARALLELISM)] = None
    """In a program that runs on every rank, under `launch` or torchrun: the `Mesh` to shard over. The result is then
    this rank's own module, which can be trained."""


@dataclass(kw_only=True)
class ClassOptions:
    model_class: Annotated[type | str | None, Option(Group.MODEL)] = None
    """The transformers class to build, such as "AutoModel". By default, the one that the config names."""


@dataclass
class ModelArgument:
    model: Annotated[str | os.PathLike[str], Option(Group.MODEL)]
    """A model on the Hugging Face Hub ("owner/name"), a local folder or a GGUF file.

    It may also be an adapter, "owner/name/subfolder", or "owner/name:Q4_K_M" for one GGUF file of a repository.
    """


@dataclass
class LLMArguments(LLMOptions, ModelArgument):
    pass


@dataclass
class LoadArguments(ClassOptions, ModuleOptions, WeightOptions, ModelArgument):
    pass


@dataclass
class ParallelizeArguments(ModuleOptions):
    module: Annotated["torch.nn.Module", Option(Group.MODEL)]
    """The module to shard, with its weights in memory."""


@dataclass
class PlanArguments(ClassOptions, ProbeOptions, PrecisionOptions, HubOptions, SplitOptions):
    model: Annotated["str | os.PathLike[str] | torch.nn.Module", Option(Group.MODEL)]
    """What `load` or `parallelize` would be given. A module may be on the meta device."""


class Options(LLMOptions):
    """Options that were checked, alone and together, before anything is imported, fetched or started."""

    devices: Any  # a kind, or a list of names that agrees with `tp`
    dtype: str
    kv_dtype: str

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.random_weights:
            self.check_against(Limit.RANDOM_WEIGHTS)
        self._check_ranks()
        self._check_decoding()
        self._check_platform()

    @property
    def device_platform(self) -> Platform:
        """The one that speaks for `devices`, whichever backend runs on them."""
        return platform_of(self.devices)

    @property
    def sparsity(self) -> Sparsity | None:
        return None if self.attention is None else Sparsity.read(self.attention)

    def refuse_decoding(self, reason: str) -> None:
        """Where these options would have no effect."""
        self.refuse(("draft", "draft_tokens", "attention", "state_slots"), reason)

    def refuse_for_own_code(self, reason: str) -> None:
        """The layouts that only optimized model families have."""
        used = self.given(Limit.OWN_CODE.excludes)
        if self.device_platform.has_one_process:  # which has settled `cache_split` itself
            used.remove("cache_split")
        Limit.OWN_CODE.check(used, why=reason)

    def grid_of(self, ranks: int) -> Grid:
        return Grid(ranks // (self.pp * self.dp), self.pp, self.dp)

    def shares_of(self, ranks: int) -> Sequence[float]:
        """For the ranks of one replica."""
        return self.shares or [1.0] * ranks

    def for_draft(self, devices: list[str]) -> tuple[list[str], "Options"]:
        """A draft runs on the first stage of each replica. This gives those of the model's `devices` too."""
        grid = self.grid_of(len(devices))
        own = [devices[rank] for replica in grid.replicas for rank in replica[: grid.tp]]
        return own, replace(
            self,
            tp=grid.tp,
            pp=1,
            devices=own if isinstance(self.devices, list) else self.devices,
            shares=self.shares and self.shares[: grid.tp],
            max_context=None,
            expert_parallel=False,
        )

    def given(self, names: Sequence[str]) -> list[str]:
        """Those of them that are options, and do not have their default."""
        return [name for name in names if getattr(self, name, None) != getattr(Options, name, None)]

    def check_against(self, limit: Limit, **details: object) -> None:
        limit.check(self.given(limit.excludes), **details)

    def refuse(self, names: Sequence[str], reason: str) -> None:
        refuse(self.given(names), reason)

    def _check_platform(self) -> None:
        if self.devices == "auto" and self.backend != "auto":
            self.devices = PLATFORMS[self.backend].default_devices
        for platform in PLATFORMS.values():
            refused = platform.declined_options if platform is self.device_platform else platform.own_options
            for names, reason in refused.items():
                self.refuse(names, reason)
        self.device_platform.check_options(self)

    def _check_decoding(self) -> None:
        if self.attention is not None:
            Sparsity.read(self.attention)
        if self.draft_tokens is not None:
            read_shape(self.draft_tokens, "model")  # the kind only sets the default
            if self.draft is None:
                raise InvalidArgument('draft_tokens needs a draft. Give one too, such as draft="ngram".')

    def _check_ranks(self) -> None:
        if self.cluster and self.devices not in ("auto", "cpu", "cuda"):
            raise InvalidArgument(
                'With cluster, devices must be "auto", "cpu" or "cuda". CUDA_VISIBLE_DEVICES chooses a host\'s GPUs.'
            )
        self._check_length("devices", self.devices if isinstance(self.devices, list) else None, self.pp * self.dp, "")
        self._check_length("shares", self.shares, self.pp, " in a replica" * (self.dp > 1))
        check_integer("tp * pp * dp", (1 if self.tp == "auto" else int(self.tp)) * self.pp * self.dp, 1, MAX_RANKS)

    def _check_length(self, name: str, values: Sequence[object] | None, stages: int, where: str) -> None:
        if values is None:
            return
        if self.tp == "auto":
            if check_integer(f"The length of {name}", len(values), 1, MAX_RANKS) % stages:
                raise InvalidArgument(f"{name} has {len(values)} entries, which {stages} stages cannot share equally.")
            self.tp = len(values) // stages
        elif len(values) != (ranks := int(self.tp) * stages):
            raise InvalidArgument(f"{name} has {len(values)} entries for {ranks} ranks{where}. Give one for each.")
