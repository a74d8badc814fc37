"""A model's programs: each is compiled when it is first needed, or ahead."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from shardwise.backends.xla.devices import RANKS, Devices

SPLIT, BY_COLUMN, WHOLE = jax.P(RANKS), jax.P(None, RANKS), jax.P()
_MOST_AT_ONCE = 8  # a compiler may need gigabytes


class Recipe(NamedTuple):
    """A function for one device. Its first argument is donated."""

    name: str
    function: Callable[..., Any]
    arguments: Callable[[], tuple[Any, ...]]  # of the right shapes, across the devices
    in_specs: tuple[Any, ...]
    out_specs: Any


class Compiler:
    def __init__(self, devices: Devices, prefix: str) -> None:
        self._devices, self._prefix = devices, prefix
        self._compiled: dict[str, Any] = {}

    def compiled(self, recipe: Recipe) -> Any:
        if recipe.name not in self._compiled:
            self._compiled[recipe.name] = self._compile(recipe)
        return self._compiled[recipe.name]

    def compile_some(self, recipes: Sequence[Recipe]) -> int:
        """As many as the cores take at once. Returns how many are still to do."""
        missing = [recipe for recipe in recipes if recipe.name not in self._compiled]
        some = missing[: min(os.cpu_count() or 1, _MOST_AT_ONCE)]
        with ThreadPoolExecutor() as threads:
            list(threads.map(self.compiled, some))
        return len(missing) - len(some)

    def _compile(self, recipe: Recipe) -> Any:
        mesh = self._devices.mesh
        mapped = jax.shard_map(
            recipe.function, mesh=mesh, in_specs=recipe.in_specs, out_specs=recipe.out_specs, check_vma=False
        )
        inward, outward = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), (recipe.in_specs, recipe.out_specs))
        jitted = jax.jit(mapped, in_shardings=inward, out_shardings=outward, donate_argnums=0)
        with self._devices.busy():
            lowered = jitted.lower(*recipe.arguments())
        return self._devices.compile(self._prefix + recipe.name, lowered)
