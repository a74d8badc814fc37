"""What TRL's trainers need on a mesh. It does not import TRL."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from transformers import TrainingArguments

from shardwise.distributed.batch_split import count_rows
from shardwise.errors import InvalidArgument
from shardwise.nn.mesh_state import MeshState
from shardwise.train.trainer_entry import Entry
from shardwise.train.trainer_models import ModelPlacer
from shardwise.train.trainer_options import check_arguments, refusal
from shardwise.train.trainer_process import as_one_process
from shardwise.train.trl_rows import as_rows, keeps_sequences_apart

SUPPORTED = ("SFTTrainer", "DPOTrainer", "KTOTrainer", "RewardTrainer")


def classes_of_trl(kind: type) -> list[type]:
    return [each for each in kind.__mro__ if each.__module__.startswith("trl.")]


def check_supported(kind: type) -> None:
    for each in classes_of_trl(kind):
        if each.__name__ not in (*SUPPORTED, "_BaseTrainer", "BaseTrainer"):
            raise InvalidArgument(
                f"TRL's {each.__name__} cannot run on a mesh, where it might not give the results of one process. "
                f"Those that can are {', '.join(SUPPORTED)}."
            )


def _check_template(path: str | None) -> None:
    if path is not None and not path.endswith((".jinja", ".j2")):
        raise refusal(
            "chat_template_path",
            path,
            "TRL would resize the embeddings of a split model. Give a .jinja file, or first call "
            "trl.clone_chat_template on the model from from_pretrained.",
        )


class TrlEntry(Entry):
    accelerator: Any
    data_collator: Any
    _mesh_state: MeshState
    _total_train_tokens: int

    def __init__(self, *args: Any, **keywords: Any) -> None:
        check_supported(type(self))
        super().__init__(*args, **keywords)

    @contextlib.contextmanager
    def _constructing(self, given: dict[str, Any], placer: ModelPlacer) -> Iterator[None]:
        """TRL itself decides which models to load, such as a reference, and with what settings."""

        def load(name: str, architecture: type | None = None, **keywords: Any) -> Any:
            return placer.load(name, architecture, **{"dtype": "float32"} | keywords)

        for name, value in given.items():
            if isinstance(value, TrainingArguments):
                check_arguments(value, "cpu")  # before the data is prepared
                _check_template(getattr(value, "chat_template_path", None))
                # TRL reads the batch size before it calls Trainer. It makes a new config from any that is not its own.
                given[name] = as_one_process(value, placer.mesh) if classes_of_trl(type(value)) else value
        for name in ("model", "ref_model"):
            if isinstance(given.get(name), nn.Module):
                given[name] = placer.split(given[name])
        # The hash names a cache of reference log-probabilities, which `_precompute_ref_logps` does not use.
        replacements = {"create_model_from_path": load, "hash_module": lambda _model: ""}
        with contextlib.ExitStack() as restore:
            for module in {sys.modules[each.__module__] for each in classes_of_trl(type(self))}:
                for name in replacements.keys() & vars(module):
                    restore.callback(setattr, module, name, getattr(module, name))
                    setattr(module, name, replacements[name])
            yield

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._divides_row:
            tokens, inputs = inputs["input_ids"].numel(), as_rows(inputs, self.data_collator, self._mesh_state.mesh.dp)
            self._total_train_tokens -= inputs["input_ids"].numel() - tokens  # TRL will count the padding
        return super().training_step(model, inputs, *args, **kwargs)  # type: ignore[misc]

    @functools.cached_property
    def _divides_row(self: Any) -> bool:
        """Only for TRL's own sum over tokens. For any other loss, each replica runs the whole row."""
        if self._mesh_state.mesh.dp == 1 or not getattr(self.data_collator, "padding_free", False):
            return False
        is_stock = all(each.__module__.startswith("trl.") for each in (self.compute_loss, type(self.data_collator)))
        has_other_terms = self.compute_loss_func or self.label_smoother or getattr(self, "aux_loss_enabled", True)
        return is_stock and not has_other_terms and keeps_sequences_apart(self.model, self.args.bf16)

    def _divided(self, batch: Any) -> Any:
        """Entries that have no row for each sequence stay whole, such as a pair's reference log-probabilities."""
        rows = len(batch["input_ids"]) if "input_ids" in batch else count_rows(batch)
        whole = {name: each for name, each in batch.items() if count_rows({name: each}) != rows}
        return whole | super()._divided({name: each for name, each in batch.items() if name not in whole})  # type: ignore[misc]

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        """Each rank keeps its own result. A cache could be there for only some, and would be named after a shard."""
        import datasets

        with contextlib.ExitStack() as restore:
            if datasets.is_caching_enabled():
                restore.callback(datasets.enable_caching)
            datasets.disable_caching()
            restore.enter_context(self.accelerator.as_main_process())
            return super()._precompute_ref_logps(*args, **kwargs)  # type: ignore[misc]

    def compute_ref_log_probs(self, *args: Any, **kwargs: Any) -> Any:
        divided = [self._divided(each) if isinstance(each, Mapping) else each for each in args]
        return super().compute_ref_log_probs(*divided, **kwargs)  # type: ignore[misc]
