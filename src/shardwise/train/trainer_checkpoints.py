"""The part of our Trainer that writes and reads checkpoints."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer import TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_callback import ExportableState, TrainerState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint, rotate_checkpoints

from shardwise.distributed.lockstep import on_first_rank
from shardwise.errors import InvalidArgument
from shardwise.nn.mesh_state import MeshState
from shardwise.train.checkpoints import load_checkpoint, read_data_position, save_checkpoint
from shardwise.train.export import save_pretrained
from shardwise.train.trainer_files import new_folder, new_model_files

_RESUMABLE = "training"  # in a checkpoint's folder, beside the ordinary model


class SavingTrainer(transformers.Trainer):
    args: Any
    model: Any
    optimizer: Any
    _mesh_state: MeshState

    def save_model(self, output_dir: str | os.PathLike[str] | None = None, _internal_call: bool = False) -> None:
        """Every rank makes the call. Other files in the folder stay."""

        def add_companions() -> None:
            if (processor := self.processing_class or getattr(self.data_collator, "tokenizer", None)) is not None:
                processor.save_pretrained(new)
            torch.save(self.args, new / TRAINING_ARGS_NAME)

        with new_model_files(Path(output_dir or self.args.output_dir).expanduser()) as new:
            save_pretrained(self.model, new)
            on_first_rank(add_companions)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        state = self.state
        self.store_flos()
        folder, best = self._checkpoint_of(state.global_step), self._checkpoint_of(state.best_global_step)
        if best == folder or on_first_rank(best.is_dir):
            state.best_model_checkpoint = str(best)
        stateful: Any = [
            each for each in [*self.callback_handler.callbacks, self.control] if isinstance(each, ExportableState)
        ]
        state.stateful_callbacks = TrainerState(stateful_callbacks=stateful).stateful_callbacks

        def add_state() -> None:
            if not self.args.save_only_model:
                self._save_rng_state(str(new))
            state.save_to_json(str(new / TRAINER_STATE_NAME))

        with new_folder(folder) as new:
            self.save_model(str(new), _internal_call=True)
            if not self.args.save_only_model:
                rows = self.get_total_train_batch_size(self.args)
                save_checkpoint(
                    model, self.optimizer, new / _RESUMABLE, scheduler=self.lr_scheduler, data_position=rows
                )
            on_first_rank(add_state)
        limit, protected = self.args.save_total_limit, state.best_model_checkpoint
        on_first_rank(lambda: rotate_checkpoints(self.args.output_dir, limit, protected, use_mtime=True))

    def _checkpoint_of(self, step: int | None) -> Path:
        return Path(self.args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{step}")

    def _find_checkpoint(self, wanted: Any) -> str:
        found = get_last_checkpoint(self.args.output_dir) if wanted is True else os.fspath(wanted)
        if found is None:
            raise InvalidArgument(f"{self.args.output_dir} holds no checkpoint. Leave out resume_from_checkpoint.")
        if not Path(found, _RESUMABLE).is_dir():
            raise InvalidArgument(
                f"{found} is no checkpoint that shardwise's Trainer wrote without save_only_model, so it cannot be "
                "resumed. To start from a folder's weights, give it to shardwise.load."
            )
        return str(found)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The weights come later, with the optimizer."""

    def _load_optimizer_and_scheduler(self, checkpoint: Any) -> None:
        folder = Path(checkpoint, _RESUMABLE)
        saved = read_data_position(folder)
        if saved != (rows := self.get_total_train_batch_size(self.args)) and not self.args.ignore_data_skip:
            raise InvalidArgument(
                f"A step had {saved} rows in {checkpoint} and now has {rows}, so its place in the data would be lost. "
                "Keep per_device_train_batch_size * gradient_accumulation_steps * dp, or set ignore_data_skip."
            )
        # transformers restores the generators itself, once it has replayed the order of the data.
        states = self._mesh_state.rng.all_states()
        load_checkpoint(self.model, self.optimizer, folder, scheduler=self.lr_scheduler)
        self._mesh_state.rng.set_all_states(*states)

    def _load_best_model(self) -> None:
        load_checkpoint(self.model, None, Path(str(self.state.best_model_checkpoint), _RESUMABLE))
