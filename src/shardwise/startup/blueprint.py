"""Everything that is settled from the config alone, before any weights are fetched."""

import contextlib
from functools import partial

from shardwise.checkpoint.dtypes import MODEL_DTYPES
from shardwise.decoder.description import Description
from shardwise.decoder.families.registry import describe
from shardwise.decoder.planning import plan_decoder
from shardwise.ranks.host import Host
from shardwise.startup.devices import device_choices, free_memory
from shardwise.startup.layout import CacheSize, Layout, NotEnoughMemory
from shardwise.startup.options import Options


class Blueprint:
    def __init__(self, model: object, options: Options, host: Host) -> None:
        self.options, self.host = options, host
        self.source = options.source(model)
        self._device_choices = device_choices(options, host)
        self.config = self.source.read_config(dict(options.config_overrides or {}))
        self.description = describe(self.config)
        stated = str(self.config.dtype).removeprefix("torch.") if options.dtype == "auto" else options.dtype
        self.dtype: str | None = stated if stated in MODEL_DTYPES else None  # None: as the weights are stored

    def lay_out(self, description: Description, dtype: str) -> Layout:
        """On the fewest devices that hold the model and a whole context, or else on all of them."""
        for devices in self._device_choices[:-1]:
            layout = Layout(description, dtype, devices, self.options)
            with contextlib.suppress(NotEnoughMemory):
                if self.fit_cache(layout).context == layout.context:
                    return layout
        return Layout(description, dtype, self._device_choices[-1], self.options)

    def fit_cache(self, layout: Layout) -> CacheSize:
        return layout.fit_cache(partial(free_memory, host=self.host))

    def tensors_before_overrides(self) -> set[str]:
        """If config_overrides takes away layers or biases, the user means their tensors to go unused."""
        if not self.options.config_overrides:
            return set()
        with contextlib.suppress(Exception):  # the overrides may be what makes the config valid
            return set(plan_decoder(describe(self.source.read_config({})), [1]).tensors)
        return set()
