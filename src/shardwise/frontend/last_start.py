"""What a model's last start found in its checkpoint, so that the ranks can load while the caller imports transformers.

That is only a guess. The checkpoint is read as always, and those ranks are kept only if it gives the very same.
"""

import contextlib
import hashlib
import io
import os
import pickle
from pathlib import Path
from tempfile import NamedTemporaryFile

from shardwise.planning.layout import Layout, ModelWeights
from shardwise.planning.model_config import ModelConfig
from shardwise.system import cache_folder

_MOST_KEPT = 32
_SHAPING_OPTIONS = "revision cache_dir dtype quantize config_overrides random_weights adapter draft"


class LastStart:
    def __init__(self, blueprint: ModelConfig) -> None:
        self._blueprint = blueprint
        key = repr(
            [blueprint.named_source.name, *(getattr(blueprint.options, name) for name in _SHAPING_OPTIONS.split())]
        )
        self._name = hashlib.sha256(os.fsencode(key)).hexdigest()

    def recall(self) -> Layout | None:
        """Today's layout of what was found then, if it fits in memory."""
        # Any fault, as of a file that another release wrote, only costs the head start.
        with contextlib.suppress(Exception), (cache_folder("starts") / self._name).open("rb") as file:
            if os.fstat(file.fileno()).st_uid == os.getuid():  # a pickle can run code
                layout = self._blueprint.lay_out(*pickle.load(file))
                layout.job(layout.fit_cache(self._blueprint.free_memory).capacity)  # raises if it cannot run
                os.utime(file.fileno())  # the least recently used are dropped
                return layout
        return None

    def remember(self, layout: Layout) -> None:
        if any(each.scratch.is_used for each in self._blueprint.adapters):  # those files will be gone
            self.forget()
            return
        with contextlib.suppress(OSError, RuntimeError):  # a home that is read-only, full or unknown
            folder = cache_folder("starts")
            folder.mkdir(parents=True, exist_ok=True)
            for stale in sorted(folder.iterdir(), key=os.path.getmtime, reverse=True)[_MOST_KEPT - 1 :]:
                stale.unlink()
            with NamedTemporaryFile(dir=folder, delete=False) as file:
                pickle.dump(_contents(layout), file)
            Path(file.name).replace(folder / self._name)

    def forget(self) -> None:
        with contextlib.suppress(OSError, RuntimeError):
            (cache_folder("starts") / self._name).unlink()


def have_same_contents(first: Layout, second: Layout) -> bool:
    return _every_value(first) == _every_value(second)


def _contents(layout: Layout) -> tuple[ModelWeights, ModelWeights | None]:
    return layout.contents, layout.draft.contents if layout.draft else None


def _every_value(layout: Layout) -> bytes:
    """All that a rank is sent. Quantized and merged tensors have no `==` that looks at it."""
    pickler = pickle.Pickler(buffer := io.BytesIO())
    pickler.fast = True  # or the bytes would also depend on which equal objects are one
    pickler.dump(_contents(layout))
    return buffer.getvalue()
