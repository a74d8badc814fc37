"""Everything that is settled from the config alone, before any weights are fetched."""

import contextlib
import copy
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from shardwise.checkpoint.adapters.files import Adapter, read_adapter, read_settings
from shardwise.checkpoint.catalog import read_catalog, stored_dtype
from shardwise.checkpoint.manifest import check_saved_files
from shardwise.checkpoint.names import some_of
from shardwise.checkpoint.scratch import Scratch
from shardwise.checkpoint.source import ADAPTER_CONFIG, ModelSource
from shardwise.checkpoint.wrapped import TowerSource, is_of_tower, unwrapped_name, wrapped_name
from shardwise.combinations import Limit
from shardwise.config import CacheSplit, Options
from shardwise.errors import ShardwiseError
from shardwise.host import Host
from shardwise.logger import warn
from shardwise.models.adapter_changes import CannotStayApart, unmerged
from shardwise.models.adapters import adaptable, adapted
from shardwise.models.shard_plan import plan_decoder
from shardwise.models.spec import ModelSpec
from shardwise.models.unmerged import UnmergedAdapter
from shardwise.models.weight_map import match_checkpoint
from shardwise.planning.devices import AvailableDevices
from shardwise.planning.layout import Layout, ModelWeights
from shardwise.planning.measured_hosts import faster_split, within_memory
from shardwise.planning.sources import adapted_source, draft_source, model_source, read_tokenizer, unmerged_sources
from shardwise.quantization.methods.registry import reader_for
from shardwise.quantization.schemes import check_scheme
from shardwise.quantization.tensors import QuantizedTensor
from shardwise.tensors.dtypes import MODEL_DTYPES, dtype_name
from shardwise.tensors.sources import Catalog


class ModelConfig:
    """Making one is quick. The first look at its config imports transformers, which takes seconds."""

    def __init__(
        self,
        model: object,
        options: Options,
        host: Host,
        available: AvailableDevices | None = None,
        in_parts: bool = False,
    ) -> None:
        self.options, self.host = options, host
        self.draft_source = draft_source(options)
        self.name = ModelSource.resolve(model)  # to open it again with these options, which may add a subfolder
        self.named_source = model_source(model, options, in_parts)
        self.adapted_source = adapted_source(model, options, in_parts)
        self.unmerged_sources = unmerged_sources(options)
        self.available = available or AvailableDevices.find(options, host)
        self.free_memory = self.available.free_memory
        self.added_later: list[Adapter] = []  # unmerged, but the model's class and head must suit them

    def beneath(self, adapter: Adapter) -> "ModelConfig":
        """The model without the option `adapter`, whose files those are."""
        options = copy.copy(self.options)
        options.adapter = None
        base = ModelConfig(self.name, options, self.host, self.available)
        base.added_later = [adapter]
        return base

    @property
    def source(self) -> ModelSource:
        """That of the config and the weights, also where an adapter was named as the model."""
        return self.adapted_source.whole

    @property
    def adapter_sources(self) -> list[ModelSource]:
        return self.adapted_source.adapters

    @cached_property
    def config(self) -> Any:
        if self.source.is_folder and not self.source.is_gguf:
            check_saved_files(self.source)  # first, since a newer format may have another config
        return self.source.read_config(dict(self.options.config_overrides or {}))

    def check_adapters(self) -> bool:
        """Whether there are any. Only their settings are fetched."""
        if not (sources := self.adapter_sources):
            return False
        if self.options.random_weights:
            Limit.RANDOM_WEIGHTS.check(["adapter"])
        for source in sources:
            read_settings(source)
        return True

    @cached_property
    def adapters(self) -> list[Adapter]:
        if not self.check_adapters():
            return []
        if self.options.adapter is None and self.source in self.adapter_sources:
            warn(
                f"{self.source.name} holds an adapter beside its weights, which is applied as in transformers. "
                f"If it is merged into them already, remove {ADAPTER_CONFIG}."
            )
        return list(map(read_adapter, self.adapter_sources))

    @cached_property
    def unmerged_adapters(self) -> dict[str, Adapter]:
        """By name. Their base is this model, whichever they name."""
        sources = self.unmerged_sources.items()
        return {name: read_adapter(replace(each, applied_to=self.adapted_source)) for name, each in sources}

    @cached_property
    def tokenizer(self) -> Any:
        return read_tokenizer(self.adapted_source, self.config, self.options)

    def read_catalog(self, source: ModelSource | None = None) -> Catalog:
        _ = self.adapters, self.unmerged_adapters  # a fault in them spares the download of the weights
        return read_catalog(source.whole if source else self.source, self.config)

    @cached_property
    def obstacle_to_decoder(self) -> str | None:
        """Why the model runs on transformers' code or its own, if it does."""
        from shardwise.models.families.registry import family_of, lacking_setting

        family = self.config.model_type
        if self.options.model_impl == "transformers":
            return 'model_impl is "transformers"'
        if self.source.runs_own_code(self.config):
            return f"this {family} model brings its own code"
        if family_of(self.config) is None:
            return f"{family} has no optimized implementation"
        if setting := lacking_setting(self.config, self.options.max_context):
            return f"the optimized implementation of {family} lacks {setting}"
        platform = self.available.platform
        if platform.layer_features is not None and (lacking := self.spec.needs - platform.layer_features):
            return f"the {platform.name} backend lacks {' and '.join(sorted(lacking))} for {family}"
        return None

    @property
    def is_optimized(self) -> bool:
        return self.obstacle_to_decoder is None

    @property
    def is_optimized_causal_lm(self) -> bool:
        """Unlike a classifier, say, of the same family."""
        names = self.config.architectures or ["Model"]
        endings = ("ForConditionalGeneration",) if self.has_tower else ("ForCausalLM", "Model")
        return self.is_optimized and (not self.config.architectures or names[0].endswith(endings))

    @property
    def has_tower(self) -> bool:
        """Whether it is a vision-language model whose text half may run on the decoder."""
        from shardwise.models.families.wrappers import has_tower

        return has_tower(self.config)

    @property
    def language_model_class(self) -> str:
        """The name of transformers' class that the decoder stands for."""
        return "AutoModelForImageTextToText" if self.has_tower else "AutoModelForCausalLM"

    @cached_property
    def spec(self) -> ModelSpec:
        return _describe(self.config)

    @property
    def dtype(self) -> str | None:
        """None if it is that in which the weights are stored."""
        if (stated := self.options.dtype) == "auto":
            stated = dtype_name(self.config.dtype or (self.config.text_config.dtype if self.has_tower else None))
        return stated if stated in MODEL_DTYPES else None

    def expected_weights(self) -> ModelWeights:
        """From the config alone."""
        self.check_adapters()
        dtype = self.available.runnable(self.dtype or "float32")
        return ModelWeights(self.spec, dtype, self.options.quantize, tower=self._tower(dtype, None))

    def fetch_weights(self, source: ModelSource | None = None, merges: bool = False) -> ModelWeights:
        """`source` has them, if the config's own source does not. Unless it `merges`, an adapter may stay apart."""
        check_scheme(self.options.quantize, reader_for(self.config).kinds)
        return self.weights_of(self.read_catalog(source), merges)

    def weights_of(self, catalog: Catalog, merges: bool = False) -> ModelWeights:
        is_wrapper = hasattr(self.config, "text_config")
        of_text = {name: each for name, each in catalog.items() if not (is_wrapper and is_of_tower(name))}
        spec, tensors = match_checkpoint(self.spec, of_text, self._tensors_before_overrides())
        dtype = self.dtype or stored_dtype(tensors)
        dtype = self.available.runnable(dtype)
        if not merges and (applied := self._applied_apart(spec, tensors, dtype)):
            return ModelWeights(
                spec, dtype, self.options.quantize, tensors, self._tower(dtype, catalog), adapters=[applied]
            )
        quantized = {name for name, each in tensors.items() if isinstance(each, QuantizedTensor)}
        for adapter in self.adapters:
            spec, tensors = adapted(spec, tensors, adapter, dtype, *self._as_trained(adapter))
        self.warn_of_dequantizing([name for name in quantized if not isinstance(tensors.get(name), QuantizedTensor)])
        apart = [
            unmerged(name, adapter, spec, adaptable(spec, tensors, dtype, *self._as_trained(adapter)))
            for name, adapter in self.unmerged_adapters.items()
        ]
        return ModelWeights(spec, dtype, self.options.quantize, tensors, self._tower(dtype, catalog), adapters=apart)

    def warn_of_dequantizing(self, names: Collection[str]) -> None:
        """Of the checkpoint's quantized matrices that an adapter is merged into."""
        if names:
            fate = "quantized again, which loses accuracy" if self.options.quantize else "take more memory"
            warn(f"To merge the adapter, {some_of(sorted(names))} are dequantized, and {fate}.")

    def _applied_apart(self, spec: ModelSpec, tensors: dict[str, Any], dtype: str) -> UnmergedAdapter | None:
        """A quantized checkpoint's only adapter, if it can run unmerged. The weights then stay as they are."""
        is_quantized = any(isinstance(each, QuantizedTensor) for each in tensors.values())
        if len(self.adapters) != 1 or self.unmerged_adapters or not is_quantized:
            return None
        if not self.available.platform.mixes_adapters:
            return None
        [adapter] = self.adapters
        try:
            apart = unmerged(adapter.name, adapter, spec, adaptable(spec, tensors, dtype, *self._as_trained(adapter)))
        except CannotStayApart:
            return None
        return replace(apart, is_always_applied=True)

    def _as_trained(self, adapter: Adapter) -> tuple[Callable[[], Any], Callable[[str], str] | None]:
        """What builds the module that it is for, and gives that module's names if those are not ours."""
        their_name = partial(wrapped_name, self.config) if self._is_for_wrapper(adapter) else None
        return partial(self._build_module, adapter), their_name

    def _tower(self, dtype: str, catalog: Catalog | None) -> TowerSource | None:
        if not self.has_tower:
            return None
        if catalog is None:
            return TowerSource(self.source, self.config, dtype, None)
        own = {name: each for name, each in catalog.items() if is_of_tower(name)}
        # The scratch files of the text half's merge go once the ranks have loaded.
        adapters = [
            replace(each, scratch=Scratch()) for each in self.adapters if any(map(is_of_tower, each.named_tensors))
        ]
        return TowerSource(self.source, self.config, dtype, catalog if adapters else own, adapters) if own else None

    def _is_for_wrapper(self, adapter: Adapter) -> bool:
        """Or else for the text model alone, which is what AutoModelForCausalLM makes of Qwen3.5's checkpoints."""
        from shardwise.models.families.registry import FAMILIES

        has_wrapped_names = any(is_of_tower(name) or unwrapped_name(name) != name for name in adapter.named_tensors)
        return self.has_tower and (has_wrapped_names or self.config.text_config.model_type not in FAMILIES)

    def _build_module(self, adapter: Adapter) -> Any:
        from shardwise.checkpoint.meta_model import build_skeleton
        from shardwise.models.families.wrappers import text_config_of

        is_wrapped = self._is_for_wrapper(adapter)
        config = copy.copy(self.config if is_wrapped else text_config_of(self.config))
        vars(config).pop("quantization_config", None)  # PEFT needs only the shapes
        model_class = self.language_model_class if is_wrapped else "AutoModelForCausalLM"
        return build_skeleton(self.source, config, model_class, "float32")

    def lay_out(self, model: ModelWeights, draft: ModelWeights | None = None) -> Layout:
        """On the fewest devices that hold the model and a whole context, or else on all of them."""
        for devices in self.available.choices:
            tried = []
            for cache_split in self._cache_splits(model.spec, devices):
                layout = self._lay_out_on(devices, replace(self.options, cache_split=cache_split), model, draft)
                if (context := layout.longest_context(self.free_memory)) == layout.context:
                    return layout.adapt_to(self.available)
                tried.append((min(context, self.options.kv_cache_tokens or context), layout))  # rounding is no gain
        return max(tried, key=lambda each: each[0])[1].adapt_to(self.available)

    def settle_split(self, layout: Layout) -> Layout:
        """On measured hosts, stages may take the place of tensor parallelism. The options then say so."""

        def lay_out(options: Options) -> Layout:
            other = ModelConfig(self.name, options, self.host, self.available)
            return other.lay_out(layout.weights, layout.draft.weights if layout.draft else None)

        self.options, layout = faster_split(layout, self.available, self.options, lay_out)
        return layout

    def _lay_out_on(
        self, devices: list[str], asked: Options, model: ModelWeights, draft: ModelWeights | None
    ) -> Layout:
        """A second time, if the model's size shows that a shard would overflow its NUMA node."""
        available = self.available
        if available.has_cpu_speeds:
            lay_out = partial(Layout, model, devices, draft=draft, machines=available.machines)
            return within_memory(available, devices, asked, lay_out)
        layout = Layout(model, devices, options := available.options_on(devices, asked), draft, available.machines)
        needed = sum(each.weights + each.working for each in layout.footprints) // asked.dp
        if (fitted := available.options_on(devices, asked, needed)).shares == options.shares:
            return layout
        return Layout(model, devices, fitted, draft, available.machines)

    def _cache_splits(self, model: ModelSpec, devices: list[str]) -> list[CacheSplit]:
        """The better first, unless the other allows a longer context. By position adds three all-reduces a layer."""
        grid = self.options.grid_of(len(devices))
        if self.options.cache_split != "auto" or all(grid.tp <= each.kv_heads for each in model.cache_shapes.values()):
            return [self.options.cache_split]
        if any(each.parts for each in model.cache_shapes.values()):  # by heads, every rank would hold all of it
            return ["positions"]
        are_slow = self.available.splits_a_stage(grid.tp) or set(devices) != {"cpu"}
        return ["heads", "positions"] if are_slow else ["positions", "heads"]

    def _tensors_before_overrides(self) -> set[str]:
        """If config_overrides takes away layers or biases, the user means their tensors to go unused."""
        if self.options.config_overrides:
            with contextlib.suppress(ShardwiseError):  # the overrides may be what makes the config valid
                spec = _describe(self.source.read_config({}))
                return {*plan_decoder(spec, [1]).tensors, *spec.stacks}
        return set()


def _describe(config: Any) -> ModelSpec:
    from shardwise.models.families.registry import describe

    return describe(config)
