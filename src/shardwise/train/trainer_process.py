"""Makes transformers' loop on each rank that of one process, whose batches are those of all the replicas."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import convert_outputs_to_fp32, recursively_apply
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from transformers import TrainerControl, TrainingArguments
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_pt_utils import find_batch_size

from shardwise.distributed.rank_mesh import RankMesh
from shardwise.global_tensor import full_tensor
from shardwise.nn.mesh_state import mesh_state_of
from shardwise.train.clipping import clip_grad_norm


def as_one_process(given: TrainingArguments, mesh: RankMesh, device: str | None = None) -> TrainingArguments:
    """A copy. It keeps the rank as its index, by which transformers lets only the first one log and write."""
    args: Any = copy.copy(given)
    former = getattr(args, "_replicas", 1)  # one Trainer's args may be given to the next
    args.per_device_train_batch_size = args.per_device_train_batch_size // former * mesh.dp
    args.per_device_eval_batch_size = args.per_device_eval_batch_size // former * mesh.dp
    args._replicas = mesh.dp
    args.distributed_state = SimpleNamespace(
        distributed_type=DistributedType.NO, num_processes=1, process_index=mesh.rank, local_process_index=mesh.rank
    )
    if device is None:
        return args  # type: ignore[no-any-return]
    args._setup_devices, args._n_gpu = torch.device(device), int(device != "cpu")
    args.dataloader_pin_memory &= device != "cpu"
    if device != "cpu":  # TrainingArguments has made a device current, by its own rule
        torch.get_device_module(device).set_device(device)
    return args  # type: ignore[no-any-return]


class LoneAccelerator(Accelerator):  # type: ignore[misc]
    """Wraps and gathers nothing, whatever accelerate's process-wide state says of the ranks."""

    distributed_type = DistributedType.NO
    num_processes = 1

    def __init__(self, model: nn.Module, like: Accelerator, adopt: Callable[[Optimizer], Optimizer]) -> None:
        state = mesh_state_of(model)
        self._is_main, self._device_type = state.mesh.rank == 0, torch.device(state.device).type
        super().__init__(dataloader_config=like.dataloader_config)
        self._split_model, self._adopt = model, adopt

    def prepare(self, *objects: Any) -> Any:
        prepared = [self.prepare_data_loader(each) if isinstance(each, DataLoader) else each for each in objects]
        prepared = [self._adopt(each) if isinstance(each, Optimizer) else each for each in prepared]
        return prepared[0] if len(prepared) == 1 else tuple(prepared)

    def prepare_model(self, model: nn.Module, **_: Any) -> nn.Module:
        """Another model, such as a reference, computes in the precision of the one that trains."""
        if model is not self._split_model and self.native_amp:
            model.forward = convert_outputs_to_fp32(self.autocast()(model.forward))
        return model

    def prepare_data_loader(self, loader: DataLoader[Any]) -> Any:
        if getattr(loader, "_is_accelerate_prepared", False):
            return loader
        seeding = {name: getattr(self.dataloader_config, name) for name in ("use_seedable_sampler", "data_seed")}
        return prepare_data_loader(loader, num_processes=1, process_index=0, **seeding)

    def no_sync(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def autocast(self, *_: Any, **__: Any) -> Any:
        return torch.autocast(self._device_type, torch.bfloat16) if self.native_amp else contextlib.nullcontext()

    def gather(self, tensor: Any) -> Any:
        """Plain tensors, since rank 0 alone may go on to cut them short."""
        return recursively_apply(full_tensor, tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """One process has no repeated rows to drop."""
        return self.gather(input_data)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        return recursively_apply(torch.clone, self.gather(tensor))

    @property
    def is_main_process(self) -> bool:
        return self._is_main

    @contextlib.contextmanager
    def as_main_process(self) -> Iterator[None]:
        former, self._is_main = self._is_main, True
        try:
            yield
        finally:
            self._is_main = former

    def pad_across_processes(self, tensor: Any, **_: Any) -> Any:
        return tensor

    def clip_grad_norm_(self, _parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        return clip_grad_norm(self._split_model, max_norm, norm_type)


class Announced:
    """Rank 0's loader. The other ranks receive each of its batches by a broadcast."""

    def __init__(self, loader: Any, mesh: RankMesh) -> None:
        self._loader, self._mesh = loader, mesh
        self.dataset = getattr(loader, "dataset", None)
        self.rows = 0  # of the latest batch

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._loader:
            self.rows = find_batch_size(batch) or 0
            yield self._mesh.world.broadcast_object(dict(batch))


class AgreeingCallbacks(CallbackHandler):
    """A callback may ask on one rank only, by its clock for example, for what all must do together."""

    def __init__(self, like: CallbackHandler, mesh: RankMesh) -> None:
        vars(self).update(vars(like))
        self._mesh = mesh
        self.all_log_next = False  # whether the next on_log is the training loop's, which every rank reaches

    def call_event(self, event: str, *args: Any, **kwargs: Any) -> TrainerControl:
        is_shared_log, self.all_log_next = self.all_log_next, False
        control: TrainerControl = super().call_event(event, *args, **kwargs)  # type: ignore[no-untyped-call]
        rank_zero_may_be_alone = event in ("on_log", "on_prediction_step", "on_push_begin")
        if is_shared_log or not rank_zero_may_be_alone:
            asked = [name for name, is_set in vars(control).items() if name.startswith("should_") and is_set]
            for names in self._mesh.world.gather_objects(asked):
                vars(control).update(dict.fromkeys(names, True))
        return control
