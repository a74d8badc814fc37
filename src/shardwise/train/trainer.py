"""transformers' Trainer for a model on a mesh. Rank 0 loads each batch whole, and the replicas divide its rows."""

import contextlib
import functools
import inspect
import math
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from accelerate.utils import convert_to_fp32, recursively_apply
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, TrainOutput, has_length

from shardwise.distributed.batch_split import count_rows, row_counts, split_rows
from shardwise.distributed.lockstep import on_first_rank
from shardwise.errors import InvalidArgument, check_integer, check_keywords
from shardwise.global_tensor import batch_shard_in, full_tensor
from shardwise.nn.mesh_state import mesh_state_of
from shardwise.nn.sharded import map_nested
from shardwise.train.boxes import global_shape
from shardwise.train.optimizers import adopt_optimizer
from shardwise.train.prepare_model import prepare
from shardwise.train.trainer_checkpoints import SavingTrainer
from shardwise.train.trainer_entry import Entry
from shardwise.train.trainer_options import CHECKPOINTING, Layout, check_arguments, refusal
from shardwise.train.trainer_process import AgreeingCallbacks, Announced, LoneAccelerator, as_one_process
from shardwise.train.trl_entry import TrlEntry, classes_of_trl

_SIGNATURE = inspect.signature(transformers.Trainer)
_PACKED_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k")  # of the sequences in all the rows together


class Trainer(SavingTrainer):
    """A replacement for `transformers.Trainer` that trains a sharded model.

    Its results are those of transformers' Trainer in one process, with batches `dp` times as large. Create it and call
    its methods on every rank. Options that cannot work on a sharded model, such as `fsdp`, raise an error.

    Args:
        model: A model from `shardwise.load` or `shardwise.parallelize` with `mesh=`.
        args: transformers' `TrainingArguments`.
        *others: As for `transformers.Trainer`.
        zero: The ZeRO stage, as for `prepare`.
        sequence_parallel: As for `prepare`.
        **keywords: As for `transformers.Trainer`.
    """

    callback_handler: Any
    _layout = Layout(0, False)  # or an `Entry`'s

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for each in classes_of_trl(cls):
            if cls.__mro__.index(each) > cls.__mro__.index(Trainer):
                raise InvalidArgument(f"List {each.__name__} before shardwise.train.Trainer in {cls.__name__}'s bases.")
        if classes_of_trl(cls) and not issubclass(cls, TrlEntry):
            cls.__bases__ = (TrlEntry, *cls.__bases__)

    def __init__(
        self,
        model: nn.Module | None = None,
        args: TrainingArguments | None = None,
        *others: Any,
        zero: int = 0,
        sequence_parallel: bool = False,
        **keywords: Any,
    ) -> None:
        check_keywords(keywords, [*_SIGNATURE.parameters, "zero", "sequence_parallel"])
        zero, sequence_parallel = zero or self._layout.zero, sequence_parallel or self._layout.sequence_parallel
        given = _SIGNATURE.bind(model, args, *others, **keywords).arguments
        if given.get("model_init") is not None:
            raise refusal("model_init", given["model_init"], "Give a model from shardwise.load(..., mesh=mesh).")
        self._mesh_state = mesh_state_of(model)
        mesh, device = self._mesh_state.mesh, self._mesh_state.device
        if mesh.pp > 1:
            raise refusal("pp", mesh.pp, "Train with shardwise.train.forward_backward, or with shardwise finetune.")
        self._mesh_state.takes_any_batch = True  # as the last may be
        self._zero, self._sequence_parallel = check_integer("zero", zero, 0, 3), sequence_parallel
        if zero and mesh.dp > 1 and any(given.get("optimizers", ())):
            raise InvalidArgument(
                f"With zero={zero} the optimizer is made after the replicas have divided the model. Instead of "
                "optimizers, give optimizer_cls_and_kwargs, or override create_optimizer and create_scheduler."
            )
        args = args or TrainingArguments("tmp_trainer")
        check_arguments(args, device)
        super().__init__(model, as_one_process(args, mesh, device), *others, **keywords)
        self.callback_handler = AgreeingCallbacks(self.callback_handler, mesh)
        self._mixed_mesh_grads = False  # so that clipping goes through the accelerator
        self._batch_in_step = -1, 0
        self._adopted: Optimizer | None = None  # from the time that the model is prepared

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self.accelerator = LoneAccelerator(self.model, self.accelerator, self._adopt)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> TrainOutput:
        mesh = self._mesh_state.mesh
        check_arguments(self.args, self._mesh_state.device)
        rows = mesh.world.gather_objects(len(self.train_dataset) if has_length(self.train_dataset) else None)
        if len(set(rows)) > 1:
            raise InvalidArgument(f"The ranks' train_dataset has {rows} rows. Give every rank the whole dataset.")
        checkpoint = (
            on_first_rank(lambda: self._find_checkpoint(resume_from_checkpoint)) if resume_from_checkpoint else None
        )
        self._batch_in_step = -1, 0
        checkpointing = {name: value for name, value in vars(self.args).items() if name in CHECKPOINTING}
        if self._adopted is None:
            self._prepare(any(checkpointing.values()))
        vars(self.args).update(dict.fromkeys(checkpointing, False))  # or transformers would add its own to ours
        try:
            return super().train(checkpoint, *args, **kwargs)
        finally:
            vars(self.args).update(checkpointing)

    def _prepare(self, checkpoints_layers: bool) -> None:
        def make_optimizer(_parameters: object) -> Any:
            self.create_optimizer()  # an override need not return it
            return self.optimizer

        # Label smoothing tells a causal model by this name, and FSDP changes the class.
        self.model._get_name = functools.partial(str, self.model._get_name())
        _, self.optimizer = prepare(
            self.model,
            make_optimizer,
            zero=self._zero,
            mixed_precision="bf16" if self.args.mixed_precision == "bf16" else None,
            activation_checkpointing=checkpoints_layers,
            sequence_parallel=self._sequence_parallel,
            split_loss=not self._overrides_loss,  # which may read the logits
        )
        self._adopted = self.optimizer

    def _adopt(self, optimizer: Optimizer) -> Optimizer:
        """transformers calls create_optimizer in each `train`, and an override may make a new one every time."""
        if optimizer is not self._adopted:
            optimizer = self._adopted = adopt_optimizer(optimizer, self.model, self._mesh_state)
        if getattr(self.lr_scheduler, "optimizer", optimizer) is not optimizer:
            raise InvalidArgument(
                "lr_scheduler belongs to another optimizer than the one that trains, so it would have no effect. "
                "Leave it out, and make it in an override of create_scheduler, from self.optimizer."
            )
        return optimizer

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        is_due = self.control.should_log and self.state.global_step > self._globalstep_last_logged
        self.callback_handler.all_log_next = is_due
        super()._maybe_log_save_evaluate(*args, **kwargs)

    @property
    def _overrides_loss(self) -> bool:
        return getattr(self.compute_loss, "__func__", None) is not transformers.Trainer.compute_loss

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        """One loader for all, so that shuffling and random collators cannot make the ranks disagree."""
        load = functools.partial(super().get_batch_samples, epoch_iterator, num_batches, torch.device("cpu"))
        return on_first_rank(load)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """The replicas exchange gradients once, in a step's last batch."""
        replicas, is_last = self._mesh_state.replicas, self.accelerator.sync_gradients
        with replicas.accumulating(is_last), self._seeded_by_step(), self._widening_outputs():
            loss = super().training_step(model, self._divided(inputs), num_items_in_batch)
        if is_last:
            replicas.average_the_rest()
        return loss

    def _divided(self, batch: Any) -> Any:
        """A batch with too few rows runs whole on every replica."""
        mesh, batch = self._mesh_state.mesh, dict(batch)
        if batch_shard_in(batch):
            return batch
        whole = {name: batch.pop(name) for name in _PACKED_BOUNDS if name in batch}
        if mesh.dp > 1 and len(set((rows := dict(row_counts(batch))).values())) != 1:
            raise InvalidArgument(
                f"The batch's entries have different numbers of rows, {rows}, so replicas cannot divide it. "
                "Use dp=1, or a collator that gives each entry one row per example."
            )
        return whole | (split_rows(batch, mesh.dp_group) if count_rows(batch) >= mesh.dp else batch)

    def _widening_outputs(self) -> contextlib.AbstractContextManager[Any]:
        """As accelerate does under mixed precision, so that a loss made from them is not rounded to bfloat16."""
        if self.args.mixed_precision != "bf16" or not (
            self._overrides_loss or self.compute_loss_func or self.label_smoother
        ):
            return contextlib.nullcontext()
        hook: contextlib.AbstractContextManager[Any] = self.model.register_forward_hook(
            lambda _model, _args, output: map_nested(output, convert_to_fp32)
        )
        return hook

    @contextlib.contextmanager
    def _seeded_by_step(self) -> Iterator[None]:
        """The model's dropout leaves the generators to the data and the loss, which then draw as in one process."""
        rng, step = self._mesh_state.rng, self.state.global_step
        self._batch_in_step = (step, self._batch_in_step[1] + 1 if self._batch_in_step[0] == step else 0)
        outer = self._mesh_state.mesh.world.broadcast_object(rng.states())
        torch.manual_seed(hash((self.args.seed, *self._batch_in_step)) % (1 << 32))
        kept = [rng.states()]
        rng.set_states(outer)

        def swap(*_: Any) -> None:
            kept.append(rng.states())
            rng.set_states(kept.pop(0))

        with self.model.register_forward_pre_hook(swap), self.model.register_forward_hook(swap, always_call=True):
            yield

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """Rank 0 runs the loop, and sends the others each batch, and at last its result."""
        mesh, loop = self._mesh_state.mesh, super().evaluation_loop
        loss_only = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only

        def lead() -> Any:
            batches: Any = Announced(dataloader, mesh)

            def without_padding(values: Any) -> Any:  # transformers repeats a short batch's loss as for a whole one
                state = self.accelerator.gradient_state
                rows = state.remainder if has_length(batches.dataset) else batches.rows  # packing makes one row of all
                is_short = state.end_of_dataloader and rows > 0
                return recursively_apply(lambda each: each[:rows], values) if is_short else values

            self.gather_function = without_padding
            output: Any = loop(batches, description, loss_only, ignore_keys, metric_key_prefix)
            return output._replace(predictions=None, label_ids=None) if description == "Evaluation" else output

        self.model.eval()
        if callable(to_evaluation := getattr(self.optimizer, "eval", None)):
            to_evaluation()
        result = None if mesh.rank else lead()
        while not isinstance(message := mesh.world.broadcast_object(result), EvalLoopOutput):
            self.prediction_step(self.model, message, loss_only, ignore_keys=ignore_keys)
        return message

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> Any:
        return self._predict_with(super().prediction_step, model, inputs, prediction_loss_only, ignore_keys)

    def _predict_with(self, step: Callable[..., Any], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        is_bf16 = self.args.mixed_precision == "bf16"
        with torch.autocast(self.args.device.type, torch.bfloat16, enabled=is_bf16), self._widening_outputs():
            prediction = step(model, self._divided(inputs), *args, **kwargs)
        return tuple(convert_to_fp32(recursively_apply(full_tensor, prediction)))

    def get_num_trainable_parameters(self) -> int:
        parameters = self._mesh_state.model.named_parameters()
        return self._whole_size({name: each for name, each in parameters if each.requires_grad})

    def floating_point_ops(self, inputs: Any) -> int:
        main_input = inputs.get(getattr(self.model, "main_input_name", "input_ids"))
        return 0 if main_input is None else 6 * int(main_input.numel()) * self._size_without_embeddings

    @functools.cached_property
    def _size_without_embeddings(self) -> int:
        model = self._mesh_state.model
        tables = {f"{path}.weight" for path, each in model.named_modules() if isinstance(each, nn.Embedding)}
        return self._whole_size({name: each for name, each in model.named_parameters() if name not in tables})

    def _whole_size(self, parameters: dict[str, Tensor]) -> int:
        return sum(math.prod(global_shape(name, each, self._mesh_state)) for name, each in parameters.items())


@functools.cache
def on_mesh(trainer: Any) -> Any:
    """Makes a class that trains on a mesh from any subclass of transformers' Trainer, such as one of TRL's.

    Its `model` may be a name, an ordinary model or a model on a mesh. An ordinary model is split in place.

    Args:
        trainer: The class. Of TRL's, those that may not give the results of one process are refused when they are used.

    Returns:
        A subclass of `trainer` and of `Trainer`. It also takes `zero` and `sequence_parallel`, and either `mesh` or
        `tp` and `dp`. By default, all the ranks form one replica.

    Example:
        ```python
        SFTTrainer = shardwise.train.on_mesh(trl.SFTTrainer)
        SFTTrainer("HuggingFaceTB/SmolLM2-135M-Instruct", train_dataset=dataset, dp=2).train()
        ```
    """
    if not isinstance(trainer, type) or not issubclass(trainer, transformers.Trainer):
        raise InvalidArgument(f"on_mesh takes a subclass of transformers.Trainer, not {trainer!r}.")
    if issubclass(trainer, Entry):
        return trainer
    last = (
        (Trainer,)
        if trainer is transformers.Trainer
        else (trainer,)
        if issubclass(trainer, Trainer)
        else (trainer, Trainer)
    )
    bases = (TrlEntry if classes_of_trl(trainer) else Entry, *last)
    return types.new_class(trainer.__name__, bases, exec_body=lambda body: body.update(__doc__=trainer.__doc__))
