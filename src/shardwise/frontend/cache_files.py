"""A prompt's cache as a safetensors file that knows nothing of ranks. docs/reference/formats.md gives the format."""

import hashlib
import io
import json
import math
import os
import uuid
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import astuple
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from shardwise.backends.cache_spec import blocks_for
from shardwise.backends.interface import Cached
from shardwise.backends.kv_cache import side_by_side
from shardwise.checkpoint.code_version import code_version
from shardwise.checkpoint.result_cache import kept
from shardwise.checkpoint.safetensors_file import Contents, Types, read_header, write_to
from shardwise.errors import InvalidArgument, ShardwiseError, explained
from shardwise.frontend.engine_client import EngineClient
from shardwise.frontend.inputs.prompts import PromptReader
from shardwise.logger import warn
from shardwise.models.cache_transfer import Transfer, joined
from shardwise.models.identity import NO_EXPERTS, first_difference, settings_of, whole_checksum_of
from shardwise.models.state_transfer import StateTransfer
from shardwise.models.weight_reader import checksums_on_ranks, tensors_on_ranks
from shardwise.protocol.job import DecoderJob
from shardwise.protocol.messages import Holding, Request, SamplingMetadata
from shardwise.tensors.dtypes import READABLE, Array
from shardwise.tensors.gather import assemble
from shardwise.tensors.stored import StoredTensor

VERSION = 2  # which added recurrent states. A file without any is still written as version 1.
_TOKENS_AFTER_STATES = 8
_PIECE_ITEMS = 1 << 22
_MOST_METADATA_BYTES = 1 << 20
_FIRST_ENTRIES = 14  # of the model's identity, which every model has
_ALL_WEIGHTS, _ADAPTER = "all weights", "unmerged adapter"
_FIRST_KINDS = {"int8", "int4", "fp8", "mxfp4", "nvfp4"}  # the only ones there were while files did not list theirs


class CacheFiles:
    def __init__(self, client: EngineClient, job: DecoderJob, prompts: PromptReader, weights_key: str | None) -> None:
        self._client, self._job, self._prompts, self._weights_key = client, job, prompts, weights_key
        self._block = job.capacity.block_tokens
        self._state_shapes = job.spec.state_shapes
        self._kinds = {each.kind for each in job.quant_formats.values()}

    def export(self, tokens: list[int], path: object, adapter: int = 0) -> bytes | None:
        if path is None:
            self._write(tokens, adapter, buffer := io.BytesIO())
            return buffer.getvalue()
        if not isinstance(path, str | os.PathLike):
            raise InvalidArgument(f"path must be a file's path, not {path!r}.")
        target = Path(path).expanduser().resolve()
        with explained(f"The cache cannot be written to {path}"), ExitStack() as stack:
            if target.exists() and not _is_cache(target):
                raise InvalidArgument(f"{path} exists and is no cache, so it is left alone. Give another name.")
            if not target.parent.is_dir():
                raise InvalidArgument(f"The cache cannot be written to {path}: there is no folder {target.parent}.")
            unfinished = target.with_name(f".{uuid.uuid4().hex}.part")
            stack.callback(unfinished.unlink, missing_ok=True)
            with unfinished.open("wb") as file:
                self._write(tokens, adapter, file)
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(target)
        return None

    def import_from(self, source: object) -> list[int]:
        if isinstance(source, str | os.PathLike):
            path = Path(source).expanduser()
            with explained(f"The cache {source} cannot be read", InvalidArgument), path.open("rb") as file:
                return self._read(file, path)
        if not isinstance(source, bytes | bytearray | memoryview):
            raise InvalidArgument(f"A cache is a file's path, or bytes from export_cache, not {type(source).__name__}.")
        with explained("These bytes cannot be read as a cache", InvalidArgument):
            return self._read(io.BytesIO(source), Path("The cache"))

    @cached_property
    def _identity(self) -> dict[str, Any]:
        job = self._job
        checksums = checksums_on_ranks(self._client.ask, job.spec, job.plan, job.quant_formats)
        return settings_of(job.spec) | {
            "dtype": job.dtype,
            "kv_dtype": job.kv_dtype,
            "attention option": job.capacity.sparsity and list(astuple(job.capacity.sparsity)),
            # Last, since a setting that differs says more.
            "weights": _digest(checksums),
        }

    @cached_property
    def _all_weights(self) -> str:
        """As the ranks hold them, so that a model which was saved again, or merged with its adapter, is the same."""

        def read_back() -> str:
            job = self._job
            tensors = tensors_on_ranks(self._client.ask, job.spec, job.plan, job.quant_formats)
            return _digest({name: whole_checksum_of(tensor) for name, tensor in tensors.items()})

        version = self._weights_key and code_version("numpy", "gguf")  # another may round the same files otherwise
        return str(kept(version and f"{self._weights_key} {version}", read_back))

    def _cached(self, tokens: int) -> int:
        """How many a file has the cache of. A state cannot be rewound, and a chat's template may rewrite the last."""
        return min(tokens - 1, max(1, tokens - _TOKENS_AFTER_STATES)) if self._state_shapes else tokens

    def _types(self, count: int) -> Types:
        dtype, tokens = self._job.kv_dtype, self._cached(count)
        types: Types = {"tokens": ("int64", (count,))}
        for layer, shape in self._job.spec.cache_shapes.items():
            for name, width in shape.widths.items():
                types[f"{name}s.{layer}"] = "uint8" if dtype == "fp8" else dtype, (tokens, shape.kv_heads, width)
                if dtype in ("int8", "fp8"):
                    types[f"{name}_scales.{layer}"] = "float32", (tokens, shape.kv_heads)
        types |= {_state_name(*key): ("float32", shape.sizes) for key, shape in self._state_shapes.items()}
        return types | {"checksums": ("int64", (len(types),))}

    def _runs(self, tables: list[list[int]], tokens: int) -> Iterator[tuple[Transfer, range]]:
        """Each with its tokens. They are short, so that memory stays flat and other requests get their steps."""
        for layer, shape in self._job.spec.cache_shapes.items():
            step = max(1, _PIECE_ITEMS // (2 * shape.kv_heads * shape.head_dim * self._block))
            blocks = tables[self._job.capacity.groups.group_of(layer)][: blocks_for(tokens, self._block)]
            for first in range(0, len(blocks), step):
                own = range(tokens)[first * self._block : (first + step) * self._block]
                yield Transfer(layer, blocks[first : first + step]), own

    def _check_room(self, tokens: list[int]) -> None:
        if len(tokens) > (room := self._job.capacity.cache_tokens):
            raise InvalidArgument(
                f"The prompt has {len(tokens)} tokens, and the cache holds {room}. Raise kv_cache_tokens."
            )

    def _write(self, tokens: list[int], adapter: int, file: BinaryIO) -> None:
        self._check_room(tokens)
        if not (count := self._cached(len(tokens))):
            raise InvalidArgument("The prompt has one token, and a model with recurrent layers exports at least two.")
        identity = self._identity | {_ALL_WEIGHTS: self._all_weights}
        if number := adapter or self._client.default_adapter:
            identity[_ADAPTER] = self._job.adapters[number - 1].digest()
        metadata = {"shardwise_cache": str(VERSION if self._state_shapes else 1), "model": json.dumps(identity)}
        metadata["weight_formats"] = " ".join(sorted(self._kinds))
        request = Request(self._client.new_id(), tokens[:count], SamplingMetadata(), wants="cache", adapter=adapter)
        replica = self._client.replica_for(request)
        with self._client.holding(request, replica) as holding:
            pieces = _with_checksums(self._pieces(tokens, holding, replica))
            write_to(file, [Contents(self._types(len(tokens)), pieces)], metadata)

    def _pieces(self, tokens: list[int], holding: Holding, replica: int) -> Iterator[tuple[str, Array]]:
        shapes = self._job.spec.cache_shapes
        yield "tokens", np.array(tokens, np.int64)
        for asked, own in self._runs(holding.tables, self._cached(len(tokens))):
            pieces = [each for each in self._client.ask(asked, replica) if each]
            cached = joined(pieces, len(asked.blocks) * self._block, shapes[asked.layer].kv_heads)
            for index, (name, width) in enumerate(shapes[asked.layer].widths.items()):
                yield f"{name}s.{asked.layer}", cached.items[: len(own), index, :, :width]
                if cached.scales is not None:
                    yield f"{name}_scales.{asked.layer}", cached.scales[: len(own), index]
        for key, shape in self._state_shapes.items():
            answers = self._client.ask(StateTransfer(*key, holding.state_slot), replica)
            yield _state_name(*key), assemble(shape.sizes, [patch for answer in answers for patch in answer])

    def _read(self, file: BinaryIO, name: Path) -> list[int]:
        try:
            metadata, tensors = read_header(file, name)
        except ShardwiseError as error:
            raise InvalidArgument(str(error)) from None
        is_usable = self._check_origin(metadata, name)
        count = math.prod(tensors["tokens"].shape) if "tokens" in tensors else 0
        if {key: (each.dtype, each.shape) for key, each in tensors.items()} != self._types(count):
            raise ValueError("its tensors are not those that its header calls for")
        shapes, has_scales = self._job.spec.cache_shapes, self._job.kv_dtype in ("int8", "fp8")
        for replica, adapter in product(range(self._client.grid.dp), self._adapters_of(metadata, name)):
            reader = _Reader(file, tensors)
            tokens = self._prompts.read(reader.next_rows("tokens", count).tolist(), "The cache's prompt")
            self._check_room(tokens)
            if not is_usable:
                self._run(tokens[: self._cached(count)], adapter, replica)
                continue
            kept_tokens = tokens[: self._cached(count) + 1]  # room counts as filled for all but the last
            request = Request(self._client.new_id(), kept_tokens, SamplingMetadata(), wants="room", adapter=adapter)
            with self._client.holding(request, replica) as holding:
                for asked, own in self._runs(holding.tables, self._cached(count)):
                    read = partial(reader.next_vectors, len(own), len(asked.blocks) * self._block)
                    names = shapes[asked.layer].widths
                    scales = read([f"{name}_scales.{asked.layer}" for name in names]) if has_scales else None
                    written = Cached(read([f"{name}s.{asked.layer}" for name in names]), scales)
                    self._client.ask(asked._replace(written=written), replica)
                for key, shape in self._state_shapes.items():
                    state = reader.next_rows(_state_name(*key), shape.sizes[0])
                    self._client.ask(StateTransfer(*key, holding.state_slot, state), replica)
                if damaged := reader.first_damaged():
                    raise InvalidArgument(f"{name} is damaged: {damaged} fails its checksum. Copy or export it again.")
        return tokens

    def _run(self, tokens: list[int], adapter: int, replica: int) -> None:
        request = Request(self._client.new_id(), tokens, SamplingMetadata(), wants="cache", adapter=adapter)
        with self._client.holding(request, replica):
            pass

    def _adapters_of(self, metadata: dict[str, str], name: Path) -> list[int]:
        """Those that the cache is for, known by their files and not by their names."""
        if (digest := json.loads(metadata["model"]).get(_ADAPTER)) is None:
            if self._client.default_adapter:
                raise InvalidArgument(f"{name} was made without this model's adapter. Run the prompt here instead.")
            return [0]
        if found := [number for number, each in enumerate(self._job.adapters, 1) if each.digest() == digest]:
            return found
        raise InvalidArgument(
            f"{name} was made with an adapter that is not among this model's adapters. Run the prompt here instead."
        )

    def _check_origin(self, metadata: dict[str, str], name: Path) -> bool:
        """False if its prompt must be run again, because the weights are now rounded in another way."""
        if "shardwise_cache" not in metadata:
            raise ValueError("export_cache did not write it")
        if int(metadata["shardwise_cache"]) > VERSION:
            raise InvalidArgument(
                f"{name} has format version {metadata['shardwise_cache']}, and this shardwise reads up to {VERSION}. "
                "Upgrade it."
            )
        ours, theirs = self._identity, json.loads(metadata.get("model", "{}"))
        if not isinstance(theirs, dict) or "weights" not in theirs or len(theirs) < _FIRST_ENTRIES:
            raise ValueError("its header does not say which model it is from")
        all_weights = theirs.pop(_ALL_WEIGHTS, None)
        theirs.pop(_ADAPTER, None)
        if ours["experts"] == NO_EXPERTS:  # a version 1 file may hold a config's settings that no layer uses
            theirs["experts"] = NO_EXPERTS
        difference = first_difference(ours, theirs) or first_difference(theirs, ours)
        if not difference and all_weights is None:
            warn(f"{name} records only a sample of its model's weights. Export it again to have them all compared.")
        elif not difference and all_weights != self._all_weights:
            difference = "weights"
        match difference:
            case "weights" if "weight_formats" not in metadata and self._kinds - _FIRST_KINDS:
                warn(f"{name} is older than the format of these weights, so its prompt runs. Export it again.")
                return False
            case "dtype" | "kv_dtype" as option:
                raise InvalidArgument(
                    f"{name} was made with {option}={theirs[option]!r}, and this model has {ours[option]!r}. "
                    "Load both alike."
                )
            case str(entry):
                advice = ", as they do with another adapter or quantize" * (entry == "weights")
                raise InvalidArgument(
                    f"{name} comes from another model: they differ in their {entry}{advice}. "
                    "Run the prompt here instead."
                )
        return True


def _state_name(layer: int, name: str) -> str:
    return f"{name}_state.{layer}"


def _digest(checksums: dict[str, int]) -> str:
    return hashlib.sha256(json.dumps(checksums, sort_keys=True).encode()).hexdigest()


def _is_cache(path: Path) -> bool:
    """Or empty, as a temporary file is at first."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_MOST_METADATA_BYTES)  # not parsed, so that a damaged one counts too
    return not start or (start[8:9] == b"{" and b'"shardwise_cache"' in start)


def _with_checksums(pieces: Iterator[tuple[str, Array]]) -> Iterator[tuple[str, Array]]:
    checksums = Counter[str]()
    for name, piece in pieces:
        checksums[name] = zlib.crc32(piece.tobytes(), checksums[name])
        yield name, piece
    yield "checksums", np.array([checksums[name] for name in sorted(checksums)], np.int64)


class _Reader:
    """Each tensor is read once, from its first row to its last."""

    def __init__(self, file: BinaryIO, tensors: dict[str, StoredTensor]) -> None:
        self._file, self._tensors = file, tensors
        self._done, self._checksums = Counter[str](), Counter[str]()

    def next_rows(self, name: str, count: int) -> Array:
        tensor = self._tensors[name]
        dtype = READABLE[tensor.dtype]
        self._file.seek(tensor.offset + self._done[name])
        data = self._file.read(count * tensor.strides[0] * dtype.itemsize)
        self._done[name] += len(data)
        self._checksums[name] = zlib.crc32(data, self._checksums[name])
        return np.frombuffer(data, dtype).reshape(count, *tensor.shape[1:])

    def next_vectors(self, count: int, padded: int, names: list[str]) -> Array:
        vectors = side_by_side([self.next_rows(name, count)[:, None] for name in names])
        return np.pad(vectors, [(0, padded - count)] + [(0, 0)] * (vectors.ndim - 1))

    def first_damaged(self) -> str | None:
        found = sorted(self._checksums.items())
        stored = self.next_rows("checksums", len(found))
        return next((name for (name, own), theirs in zip(found, stored, strict=True) if own != theirs), None)
