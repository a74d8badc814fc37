"""What runs instead if a GPU's kernels or graphs fail their check, for this start and for later ones."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from shardwise.backends.cuda.discovery import Gpu
from shardwise.backends.cuda.self_check.verdicts import Verdict, Verdicts
from shardwise.backends.registry import FALLBACK, PLATFORMS
from shardwise.config import Options
from shardwise.distributed.rank_setup import RankSetup
from shardwise.errors import KernelsFailed, ShardwiseError
from shardwise.logger import warn

_DECIDING = ("backend", "model_impl", "dtype", "quantize", "kv_dtype", "attention", "draft", "tp", "pp", "timeout")


class KernelFallback:
    """It is the same for all the ranks. A failure that is remembered spares loading the weights twice."""

    def __init__(self, model: str, options: Options, gpus: Sequence[Gpu], in_engine: bool) -> None:
        self._model, self._backend, self._verdicts = model, options.backend, Verdicts([gpu.card for gpu in gpus])
        self._key = model, in_engine, [getattr(options, name) for name in _DECIDING]
        self._failure = self._remembered = self._verdicts.read(self._key)

    def applied(self, setups: Sequence[RankSetup]) -> Sequence[RankSetup]:
        if self._failure is None:
            return setups
        return [replace(each, uses_graphs=False) if self._failure.in_graph else _plain(each) for each in setups]

    def note(self, failure: KernelsFailed) -> None:
        """Ranks that start from now on avoid it."""
        if self._backend != "auto" and not failure.in_graph:
            raise ShardwiseError(
                f'backend="{self._backend}" cannot run, since its kernels failed their check. Leave the option out to '
                f"use PyTorch's operations. The cause: {failure}"
            ) from None
        self._failure = Verdict(self._model, str(failure), failure.in_graph, failure.is_certain)

    def announce(self) -> None:
        """Once the ranks have loaded, which shows that the fault was not the model's."""
        if failure := self._failure:
            is_new = failure is not self._remembered
            path = self._verdicts.write(self._key, failure) if is_new else self._verdicts.path_of(self._key)
            warn(f"{failure.explanation} The cause: {failure.cause.splitlines()[0]}{_advice(path)}")


def _plain(setup: RankSetup) -> RankSetup:
    if setup.backend not in PLATFORMS:  # a module, which needs the kernels only for its quantized weights
        return replace(setup, uses_kernels=False)
    route = setup.route if FALLBACK.has_communicator else setup.route._replace(way="host")
    return replace(setup, backend=FALLBACK.name, route=route)


def _advice(path: Path | None) -> str:
    return f" See {path}, and delete it to check again." if path else ""
