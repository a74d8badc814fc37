"""Choosing XLA devices, and what their programs cannot do."""

import os
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING

from shardwise.backends.cuda.discovery import Gpu
from shardwise.backends.platform import CPU_TOKEN_COST, Finding, FoundDevices, Platform, StepLimits
from shardwise.backends.xla import discovery
from shardwise.backends.xla.settings import MOST_GATHERED, MOST_SCORES, XlaSettings
from shardwise.errors import InvalidArgument, ShardwiseError, explained
from shardwise.host import Host
from shardwise.logger import warn
from shardwise.quantization.formats.traits import FormatTraits

if TYPE_CHECKING:
    from shardwise.config import Options

_MOST_HOST_DEVICES = 256


class XlaPlatform(Platform):
    name = "xla"
    worker = "shardwise.backends.xla.worker.XlaWorker"
    device_kinds = ("xla",)
    has_numbered_devices = True
    default_devices = "xla"
    has_one_process = traces_modules = pads_shards = samples_on_device = compiles_ahead = True
    layer_features = frozenset()
    process_bytes = 250_000_000  # the compiled programs
    own_options = MappingProxyType({("buckets", "dump_programs"): 'only devices="xla" compiles programs'})
    declined_options = MappingProxyType(
        {
            ("pp", "dp", "cluster", "threads", "all_reduce"): "one process drives all the XLA devices",
            ("expert_parallel",): "XLA devices run one program, so each needs a shard of every expert",
        }
    )
    declined = MappingProxyType(
        {
            "training": 'Training, and any other program on every rank, cannot run on devices="xla", which is for '
            'inference through LLM, load and parallelize. Use "cpu" or "cuda".',
            "generation": 'Generating on devices="xla" needs an optimized model family: {reason}, which changes shape '
            "with every token. Use other devices, or shardwise.load for forward passes.",
            "generate_method": "generate cannot run through a handle on XLA devices, which compile only forward "
            'passes. Use shardwise.LLM for an optimized model family, or else devices="cpu" or "cuda".',
            "quantized": "On XLA devices, only LLM takes quantized weights, whether from quantize or a checkpoint. "
            'Use dtype="bfloat16", or devices="cpu" or "cuda".',
        }
    )

    def check_options(self, options: "Options") -> None:
        named = options.devices if isinstance(options.devices, list) else []
        if len({int(each[4:]) for each in named if each.startswith("xla:")}) != len(named):
            raise InvalidArgument(
                f'devices must name each XLA device once, as in ["xla:0", "xla:1"], not {options.devices}.'
            )
        if options.cache_split == "positions":
            raise InvalidArgument('cache_split="positions" cannot be used on XLA devices. Leave it out.')
        options.cache_split = "heads"

    def has_kernels_for(self, traits: FormatTraits) -> bool:
        """Its products follow all the traits but these."""
        return not traits.has_factors and not (traits.scale_codes and traits.scale_codes.values is not None)

    def find_devices(self, options: "Options", host: Host) -> FoundDevices:
        """By default all of them."""
        named = options.devices if isinstance(options.devices, list) else [options.devices] * (":" in options.devices)
        wanted = _indices(named) or list(range(0 if options.tp == "auto" else int(options.tp)))
        if options.tp not in ("auto", len(wanted)):
            raise InvalidArgument(f'{options.tp} ranks cannot share {options.devices}. Use devices="xla", or a list.')
        found = discovery.survey(min(max(wanted, default=0) + 1, _MOST_HOST_DEVICES))
        is_host = found.platform == "cpu"
        if max(wanted, default=0) >= len(found.free):
            advice = f"Raise {discovery.HOST_DEVICES_FLAG} in XLA_FLAGS, or leave it out." if is_host else "Use fewer."
            raise InvalidArgument(
                f"The model needs {max(wanted) + 1} XLA devices, and JAX has {len(found.free)} ({found.kind}). {advice}"
            )
        is_asked = os.environ.get("JAX_PLATFORMS") or discovery.HOST_DEVICES_FLAG in os.environ.get("XLA_FLAGS", "")
        if is_host and not is_asked:
            warn('JAX has no accelerator, so the model runs on host devices, which are slower than devices="cpu".')
        wanted = wanted or list(range(len(found.free)))
        free, owner = host.free_memory()
        shared = free // len(wanted), f"a device's part of {owner}"
        free_memory = {
            f"xla:{index}": shared if (own := found.free[index]) is None else (own, f"xla:{index} ({found.kind})")
            for index in wanted
        }
        return FoundDevices([list(free_memory)], free_memory)

    def rank_settings(self, options: "Options", devices: Sequence[str]) -> XlaSettings:
        folder = None if options.dump_programs is None else Path(options.dump_programs).expanduser().absolute()
        if folder:
            with explained(f"dump_programs cannot be {str(folder)!r}", InvalidArgument):
                folder.mkdir(parents=True, exist_ok=True)
        return XlaSettings(tuple(_indices(devices)), options.buckets or {}, folder)

    def gathered_attention(self, limits: StepLimits, context: int) -> tuple[int, int]:
        return min(max(MOST_GATHERED, context), limits.outputs * context), min(MOST_SCORES, limits.tokens * context)

    def token_cost(self, devices: Sequence[str]) -> float:
        return CPU_TOKEN_COST

    def rounds_alike(self, instruction_sets: set[str], gpus: Sequence[Gpu]) -> bool:
        return True

    def examine(self, time_all_reduce: Callable[[list[str]], Finding]) -> Iterator[Finding]:
        from importlib.metadata import version  # late, since every start imports this module

        if find_spec("jax") is None:
            yield Finding("XLA devices", "none, since the xla extra is not installed")
            return
        try:
            found = discovery.survey(1)
        except ShardwiseError as error:
            fact, _, advice = str(error).partition("\n")
            yield Finding("XLA devices", fact, advice)
        else:
            devices = "only host devices" if found.platform == "cpu" else f"{len(found.free)} ({found.kind})"
            yield Finding("XLA devices", f"{devices}, with JAX {version('jax')}")


def _indices(devices: Sequence[str]) -> list[int]:
    return [int(device.partition(":")[2]) for device in devices]
