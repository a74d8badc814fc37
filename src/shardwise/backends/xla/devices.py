"""The devices of this process, arrays that lie across them, and compiling for them."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shardwise.backends.xla.discovery import local_devices
from shardwise.backends.xla.settings import XlaSettings
from shardwise.system import cache_folder
from shardwise.tensors.dtypes import Array

RANKS = "ranks"  # the mesh's only axis
STATIC = {"static": True}  # marks a dataclass field that is no array, and so belongs to the compiled program
_BEAT_SECONDS = 0.1


class Devices:
    def __init__(self, settings: XlaSettings, heartbeat: Array) -> None:
        present = local_devices(max(settings.devices) + 1)
        self.each = [present[index] for index in settings.devices]
        self.mesh = Mesh(np.array(self.each), (RANKS,))
        self.split, self.whole = (NamedSharding(self.mesh, spec) for spec in (PartitionSpec(RANKS), PartitionSpec()))
        self._dump_folder, self._heartbeat = settings.dump_folder, heartbeat
        _configure()

    def __len__(self) -> int:
        return len(self.each)

    def put(self, part: Array | jax.Array, rank: int) -> jax.Array:
        held: jax.Array = jax.device_put(part, self.each[rank]).block_until_ready()
        return held

    def joined(self, parts: Iterable[Array | jax.Array]) -> jax.Array:
        """One part for each device, all of one shape. They follow each other along the first axis."""
        held = [self.put(part, rank) for rank, part in enumerate(parts)]
        rows, *others = held[0].shape
        joined: jax.Array = jax.make_array_from_single_device_arrays((len(held) * rows, *others), self.split, held)
        return joined

    def part_of(self, array: jax.Array, rank: int) -> jax.Array:
        part: jax.Array = next(shard.data for shard in array.addressable_shards if shard.device == self.each[rank])
        return part

    def compile(self, name: str, lowered: Any) -> Any:
        """Takes what `jax.jit(...).lower` gave. The name must tell it from this model's other programs."""
        if self._dump_folder:
            self._dump_folder.mkdir(parents=True, exist_ok=True)  # it may have been deleted since the start
            (self._dump_folder / f"{name}.mlir").write_text(lowered.as_text())
        with self.busy():
            return lowered.compile()

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Compiling may take far longer than the timeout, and shows no progress of its own."""
        is_done = threading.Event()

        def beat() -> None:
            while not is_done.wait(_BEAT_SECONDS):
                self._heartbeat += 1

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_done.set()
            thread.join()


def _configure() -> None:
    options = {
        "jax_default_matmul_precision": "highest",  # a TPU would multiply float32 in bfloat16
        "jax_enable_x64": False,
        "jax_compilation_cache_dir": os.environ.get("JAX_COMPILATION_CACHE_DIR") or str(cache_folder("xla")),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    for name, value in options.items():
        jax.config.update(name, value)
