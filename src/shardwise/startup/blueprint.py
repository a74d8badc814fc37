"""Everything that is settled from the config alone, before any weights are fetched."""

import contextlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from shardwise.checkpoint.adapters.files import Adapter, read_adapter
from shardwise.checkpoint.catalog import read_catalog
from shardwise.checkpoint.dtypes import MODEL_DTYPES
from shardwise.checkpoint.manifest import check_saved_files
from shardwise.checkpoint.quantized.schemes import Catalog
from shardwise.checkpoint.source import ModelSource
from shardwise.checkpoint.tensors import TensorSource
from shardwise.decoder.description import Description
from shardwise.decoder.planning import plan_decoder
from shardwise.decoder.quantizing import codings_of
from shardwise.errors import InvalidArgument, ShardwiseError, notice
from shardwise.ranks.host import Host
from shardwise.startup.devices import Site
from shardwise.startup.layout import Layout, NotEnoughMemory
from shardwise.startup.options import Options


class Blueprint:
    """Making one is quick. The first look at its config imports transformers, which takes seconds."""

    def __init__(self, model: object, options: Options, host: Host, site: Site | None = None) -> None:
        self.options, self.host = options, host
        self.source = options.source(model)
        self._adapter_source = options.adapter_source()
        self.site = site or Site.find(options, host)
        self.free_memory = self.site.free_memory

    @cached_property
    def config(self) -> Any:
        if self.source.is_folder and not self.source.is_gguf:
            check_saved_files(self.source)  # first, since a newer format may have another config
        return self.source.read_config(dict(self.options.config_overrides or {}))

    @cached_property
    def adapter(self) -> Adapter | None:
        if (source := self._adapter_source) is None:
            return None
        if self.source.is_gguf or getattr(self.config, "quantization_config", None):
            raise InvalidArgument(
                f"adapter cannot be merged into {self.source.name}, which is quantized or a GGUF file: rounding "
                "again would lose much of it. Use the original model, with quantize if memory is short."
            )
        adapter = read_adapter(source)
        if self.options.tokenizer is None and source.name != self.source.name and source.find("tokenizer_config.json"):
            notice(f"The model's tokenizer is used. For the adapter's own, give tokenizer={source.name!r}.")
        return adapter

    def read_catalog(self, source: ModelSource | None = None) -> Catalog:
        """The adapter is read first, so that a fault in it spares the download of the weights."""
        return read_catalog(source or self.source, self.config, self.adapter.name if self.adapter else None)

    @property
    def has_fast_description(self) -> bool:
        from shardwise.decoder.families.registry import FAMILIES

        return self.config.model_type in FAMILIES and not self.source.runs_own_code(self.config)

    @property
    def is_for_fast_decoder(self) -> bool:
        """Unlike a classifier, say, of the same family."""
        names = self.config.architectures or ["Model"]
        return self.has_fast_description and names[0].endswith(("ForCausalLM", "Model"))

    @cached_property
    def description(self) -> Description:
        return _describe(self.config)

    @property
    def dtype(self) -> str | None:
        """None if it is that in which the weights are stored."""
        stated = str(self.config.dtype).removeprefix("torch.") if self.options.dtype == "auto" else self.options.dtype
        return stated if stated in MODEL_DTYPES else None

    def lay_out(
        self, description: Description, dtype: str, tensors: Mapping[str, TensorSource] | None = None
    ) -> Layout:
        """On the fewest devices that hold the model and a whole context, or else on all of them."""
        codings = codings_of(description, tensors or {}, self.options.quantize)
        for devices in self.site.choices:
            options = self.site.options_on(devices, self.options)
            layout = Layout(description, self.site.runnable(dtype), codings, devices, options)
            with contextlib.suppress(NotEnoughMemory):
                if layout.fit_cache(self.free_memory).context == layout.context:
                    break
        return layout

    def tensors_before_overrides(self) -> set[str]:
        """If config_overrides takes away layers or biases, the user means their tensors to go unused."""
        if self.options.config_overrides:
            with contextlib.suppress(ShardwiseError):  # the overrides may be what makes the config valid
                return set(plan_decoder(_describe(self.source.read_config({})), [1]).tensors)
        return set()


def _describe(config: Any) -> Description:
    from shardwise.decoder.families.registry import describe

    return describe(config)
