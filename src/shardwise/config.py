"""The options of `LLM`, checked before anything is imported, fetched or started."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardwise.backends.sparsity import Sparsity
from shardwise.backends.xla.settings import read_buckets
from shardwise.checkpoint.source import ModelSource
from shardwise.errors import InvalidArgument, check_choice, check_integer, check_positive, explained
from shardwise.protocol.draft_tree import read_shape
from shardwise.quantization.codes import KINDS
from shardwise.sharding.grid import Grid
from shardwise.tensors.dtypes import MODEL_DTYPES, dtype_name

MAX_RANKS = 256
MAX_THREADS = 1024
_DTYPE_NAMES = {"fp32": "float32", "float": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}


def _read_dtype(dtype: object) -> str:
    name = dtype_name(dtype or "auto")
    return _DTYPE_NAMES.get(name, name)


def is_xla(devices: Sequence[str]) -> bool:
    return any(device.startswith("xla") for device in devices)


@dataclass(kw_only=True)
class Options:
    """After checking, `devices` is a kind or a list, `dtype` is a name or "auto", and lists agree with `tp`."""

    tp: int | str = "auto"
    pp: int = 1
    dp: int = 1
    cluster: str | None = None
    expert_parallel: bool = False
    cache_split: str = "auto"
    devices: Any = "auto"
    shares: Sequence[float] | None = None
    dtype: Any = "auto"
    quantize: str | None = None
    kv_dtype: Any = "auto"
    threads: int | None = None
    timeout: float = 120
    config_overrides: Mapping[str, Any] | None = None
    revision: str | None = None
    subfolder: str | None = None
    token: str | bool | None = None
    cache_dir: str | os.PathLike[str] | None = None
    trust_remote_code: bool = False
    random_weights: bool = False
    max_context: int | None = None
    kv_cache_tokens: int | None = None
    memory_fraction: float = 0.9
    tokenizer: Any = None
    adapter: str | os.PathLike[str] | None = None
    draft: str | os.PathLike[str] | None = None
    draft_tokens: Any = None
    attention: Mapping[str, int] | None = None
    backend: str = "auto"
    all_reduce: str = "auto"
    buckets: Mapping[str, Sequence[int]] | None = None
    warmup: bool = False
    dump_programs: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        self.dtype, self.kv_dtype = _read_dtype(self.dtype), _read_dtype(self.kv_dtype)
        check_choice("dtype", self.dtype, ("auto", *MODEL_DTYPES))
        check_choice("kv_dtype", self.kv_dtype, ("auto", "int8", "fp8", *MODEL_DTYPES))
        if self.quantize is not None:
            check_choice("quantize", self.quantize, KINDS)
        check_choice("backend", self.backend, ("auto", "cpu", "cuda", "xla", "reference"))
        check_choice("all_reduce", self.all_reduce, ("auto", "nccl", "symmetric", "host"))
        check_choice("cluster", self.cluster, (None, "ray", "torchrun"))
        check_choice("cache_split", self.cache_split, ("auto", "heads", "positions"))
        for switch in ("trust_remote_code", "random_weights", "expert_parallel", "warmup"):
            check_choice(switch, getattr(self, switch), (True, False))
        self.timeout = check_positive("timeout", self.timeout)
        self.memory_fraction = check_positive("memory_fraction", self.memory_fraction, 1)
        for count, low, high in [("threads", 1, MAX_THREADS), ("max_context", 2, 2**24), ("kv_cache_tokens", 1, 2**28)]:
            if getattr(self, count) is not None:
                setattr(self, count, check_integer(count, getattr(self, count), low, high))
        if not isinstance(self.config_overrides, Mapping | None):
            raise InvalidArgument(f"config_overrides must be a dict, not {self.config_overrides!r}.")
        if not isinstance(self.subfolder, str | None):
            raise InvalidArgument(f"subfolder must be a string, not {self.subfolder!r}.")
        if self.adapter is not None and self.random_weights:
            raise InvalidArgument("adapter needs the model's own weights, so it cannot go with random_weights.")
        self._check_ranks()
        self._check_decoding()
        self._check_xla()

    @property
    def on_xla(self) -> bool:
        return is_xla(self.devices if isinstance(self.devices, list) else [self.devices])

    @property
    def sparsity(self) -> Sparsity | None:
        return None if self.attention is None else Sparsity.read(self.attention)

    def source(self, model: object) -> ModelSource:
        """The model as it was named, without `adapter`."""
        name = ModelSource.resolve(model)
        if self.subfolder:
            if "/" not in name or ModelSource(name).is_gguf:
                raise InvalidArgument(f'With subfolder, the model must be a folder or "owner/repo", not {model!r}.')
            name = ModelSource.resolve(f"{name}/{self.subfolder.strip('/')}")
        return ModelSource(name, self.revision, self.token, self.cache_dir, self.trust_remote_code)

    def adapted_source(self, model: object) -> ModelSource:
        source, adapter = self.source(model), self.adapter_source()
        return replace(adapter, applied_to=source) if adapter else source

    def tokenizer_source(self) -> ModelSource:
        """Where `tokenizer` is a name. `revision` and `subfolder` are the model's alone."""
        name = ModelSource.resolve(self.tokenizer)
        return ModelSource(name, None, self.token, self.cache_dir, self.trust_remote_code)

    def adapter_source(self) -> ModelSource | None:
        """`revision` is the model's, and means nothing in the adapter's repository."""
        if self.adapter is None:
            return None
        try:
            name = ModelSource.resolve(self.adapter)
            return ModelSource(name, None, self.token, self.cache_dir, self.trust_remote_code)
        except InvalidArgument:
            raise InvalidArgument(
                f"adapter must be a hub name or a folder with adapter_config.json, not {self.adapter!r}."
            ) from None

    def draft_source(self) -> ModelSource | None:
        """None unless the draft has weights. As for an adapter, `revision` is not its own."""
        if self.draft is None or self.draft == "ngram":
            return None
        try:
            return ModelSource(ModelSource.resolve(self.draft), None, self.token, self.cache_dir)
        except InvalidArgument as error:
            raise InvalidArgument(f'draft must be "ngram", a model or an EAGLE head. {error}') from None

    def read_tokenizer(self, model: ModelSource, config: Any) -> Any:
        """The one that was given, or else the model's own, or None."""
        given = self.tokenizer
        if given is None:
            return model.read_tokenizer(config)
        if isinstance(given, str | os.PathLike):
            given = self.tokenizer_source().read_tokenizer()
        if not hasattr(given, "apply_chat_template"):
            raise InvalidArgument(
                f"tokenizer must be a transformers tokenizer, or the name or folder of one, not {self.tokenizer!r}."
            )
        return given

    def refuse_decoding(self, reason: str) -> None:
        """Where the options that only the fast decoder has would have no effect."""
        self._refuse(("draft", "draft_tokens", "attention"), reason)

    def refuse_spreading(self, reason: str) -> None:
        """Where the layouts that only the fast decoder has cannot run."""
        if not self.on_xla:  # which has refused them already, and has set `cache_split` itself
            self._refuse(("pp", "cluster", "expert_parallel", "cache_split"), reason)

    def grid_of(self, ranks: int) -> Grid:
        return Grid(ranks // (self.pp * self.dp), self.pp, self.dp)

    def shares_of(self, ranks: int) -> Sequence[float]:
        """For the ranks of one replica."""
        return self.shares or [1.0] * ranks

    def wants_int8(self) -> bool:
        """For a model that keeps its own forward, which has no other kind."""
        if self.quantize not in (None, "int8"):
            raise InvalidArgument(
                f'quantize={self.quantize!r} needs LLM and a fast family. Any other model takes quantize="int8".'
            )
        return self.quantize == "int8"

    def _refuse(self, names: Sequence[str], reason: str) -> None:
        if given := [name for name in names if getattr(self, name) != getattr(Options, name)]:
            raise InvalidArgument(f"{' and '.join(given)} cannot be used here: {reason}.")

    def _check_xla(self) -> None:
        if self.backend == "xla" and self.devices == "auto":
            self.devices = "xla"
        if not self.on_xla:
            self._refuse(("buckets", "dump_programs"), 'only devices="xla" compiles programs')
            return
        listed = self.devices if isinstance(self.devices, list) else []
        if len({int(each[4:]) for each in listed if each.startswith("xla:")}) != len(listed):
            raise InvalidArgument(
                f'devices must name each XLA device once, as in ["xla:0", "xla:1"], not {self.devices}.'
            )
        self._refuse(("pp", "dp", "cluster", "threads", "all_reduce"), "one process drives all the XLA devices")
        self._refuse(("expert_parallel",), "XLA devices run one program, so each needs a slice of every expert")
        if self.cache_split == "positions":
            raise InvalidArgument('cache_split="positions" cannot be used on XLA devices. Leave it out.')
        self.cache_split = "heads"
        self.buckets = None if self.buckets is None else read_buckets(self.buckets)
        if not isinstance(self.dump_programs, str | os.PathLike | None):
            raise InvalidArgument(f"dump_programs must be a folder, not {self.dump_programs!r}.")

    def _check_decoding(self) -> None:
        if self.attention is not None:
            Sparsity.read(self.attention)
        if self.draft_tokens is not None:
            read_shape(self.draft_tokens, "model")  # the kind only sets the default
            if self.draft is None:
                raise InvalidArgument('draft_tokens needs a draft. Give one too, such as draft="ngram".')
        if self.draft_source() and self.pp > 1:
            raise InvalidArgument(
                'With pp, the only draft is "ngram": a model\'s guesses would have to come before the first stage. '
                "Use that, or leave pp out."
            )

    def _check_ranks(self) -> None:
        if self.shares is not None:
            with explained("shares must be a list of numbers", InvalidArgument):
                self.shares = [check_positive("Each of shares", share) for share in self.shares]
        is_list = isinstance(self.devices, list | tuple)
        self.devices = list(map(str, self.devices)) if is_list else str(self.devices)
        for device in self.devices if is_list else [self.devices]:
            if not re.fullmatch(r"cpu|mps|(cuda|xpu|xla)(:\d+)?", device) and (is_list or device != "auto"):
                raise InvalidArgument(
                    'devices must be "auto", "cpu", "cuda", "xla" or a list such as ["cuda:0", "cuda:1"], '
                    f"not {device!r}."
                )
        if self.cluster and self.devices not in ("auto", "cpu", "cuda"):
            raise InvalidArgument(
                'With cluster, devices must be "auto", "cpu" or "cuda". CUDA_VISIBLE_DEVICES chooses a host\'s cards.'
            )
        self.pp, self.dp = (check_integer(name, getattr(self, name), 1, MAX_RANKS) for name in ("pp", "dp"))
        if self.tp != "auto":
            self.tp = check_integer('tp, unless it is "auto",', self.tp, 1, MAX_RANKS)
        self._check_length("devices", self.devices if is_list else None, self.pp * self.dp, "")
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
