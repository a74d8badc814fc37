"""Running micro-batches through the stages, in the order of PyTorch's 1F1B schedule."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from shardwise.autoshard.worker.mesh.pipeline_stage import Pass, StageRunner
from shardwise.global_tensor import as_local
from shardwise.global_tensor.collectives import with_backward
from shardwise.nn.mesh_state import MeshState
from shardwise.train.boxes import local
from shardwise.train.replicas import Replicas


def run_stages(state: MeshState, count: int, loss_of: Callable[[int], Tensor]) -> None:
    """Each micro-batch's forward and backward pass. `loss_of` takes its number."""
    mesh, runner = state.mesh, state.stage
    numbers = torch.arange(max(count, mesh.pp), dtype=torch.float32, device="cpu")  # the schedule needs that many
    number = numbers[:1].clone().requires_grad_()
    stage = PipelineStage(
        _Turns(runner, count, loss_of),
        mesh.pp_rank,
        mesh.pp,
        numbers.device,
        input_args=number if mesh.pp_rank else numbers[:1],
        output_args=number,
        group=runner.neighbours.group,
    )
    schedule = Schedule1F1B(stage, len(numbers), loss_fn=lambda output, _target: output.sum(), scale_grads=False)
    schedule.step(*[numbers] * (mesh.pp_rank == 0), target=numbers)
    runner.finish()


class _Turns(nn.Module):
    """What the schedule takes for a stage. Its buffers have fixed shapes, and micro-batches don't, so it passes on
    only their numbers. The activations travel beside those."""

    def __init__(self, runner: StageRunner, count: int, loss_of: Callable[[int], Tensor]) -> None:
        super().__init__()
        self._runner, self._count, self._loss_of = runner, count, loss_of
        self._passes: dict[int, Pass] = {}
        self.zero = nn.Parameter(torch.zeros(1, dtype=torch.float32, device="cpu"))  # or the first has no backward

    def forward(self, number: Tensor) -> Tensor:
        index = int(number.detach())
        if index < self._count:
            self._passes[index] = self._runner.forward(partial(self._loss_of, index))
        return with_backward(number + self.zero, backward=partial(self._backward, index))

    def _backward(self, index: int, gradient: Tensor) -> Tensor:
        if index < self._count:
            self._runner.backward(self._passes.pop(index))
        return gradient


@as_local()
@torch.no_grad()
def sum_shared_gradients(model: nn.Module, state: MeshState, replicas: Replicas) -> None:
    """Of the weights that several stages hold, such as a tied embedding."""
    stages = state.mesh.pp_group
    shared = {name: each for name, each in model.named_parameters() if len(state.stages_of(name)) > 1}
    own = {name: (local(each).shape, each.dtype) for name, each in shared.items() if each.grad is not None}
    for name, (shape, dtype) in stages.gather_merged(own).items():
        if name not in shared:
            stages.all_reduce_in_place(torch.zeros(shape, dtype=dtype, device=state.device))
            continue
        if shared[name].grad is None:
            shared[name].grad = torch.zeros_like(shared[name])
        replicas.note_use(name)
        gradient = local(shared[name].grad)
        gradient.copy_(stages.all_reduce_in_place(gradient.contiguous()))
