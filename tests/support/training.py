"""Ways to use a rank's part of a module. Each gives what must be equal to one process's result."""

import copy

import numpy as np
import torch

import shardwise as sw
from shardwise.distributed.rank_context import rank_context
from support import custom
from support.zoo import rerandomised


class Net(custom.Block):
    def encode(self, x):
        return x + self.mlp(self.norm(x))

    def forward(self, x):
        return super().forward(x) * (np.random.rand() if self.training else 1)


class WithAuxiliaryLoss(custom.Leaky):
    def forward(self, x):
        return super().forward(x, mean=self.training)


class WithComplexWeight(custom.Block):
    def __init__(self):
        super().__init__()
        self.filters = torch.nn.ParameterList([torch.full((48,), 1 + 1j)])

    def forward(self, x):
        return super().forward((x * self.filters[0]).real)


def _input_gradient(call):
    def use(model, x):
        call(model, x.requires_grad_()).sin().sum().backward()
        return x.grad

    return use


def _unfreeze_and_step(model, x):
    optimizer = torch.optim.SGD(model.requires_grad_(True).parameters(), 0.01)
    model(x).sin().sum().backward()
    optimizer.step()
    return model(x).detach()


def _in_training(model, x):
    np.random.seed(sw.Mesh().rank if hasattr(model, "plan") else 0)
    return model.train()(x)


USES = {
    "forward": _input_gradient(lambda model, x: model.forward(x)),
    "method": _input_gradient(lambda model, x: model.encode(x)),
    "submodules": _input_gradient(lambda model, x: model.mlp(x + model.attention(x))),
    "unfrozen": _unfreeze_and_step,
    "numpy's generator": _in_training,
}


def _refusal(action):
    try:
        action()
    except sw.ShardwiseError as error:
        return str(error)


def use_all():
    """On a rank."""
    mesh, results = sw.Mesh(), {}
    x = torch.randn(2, 5, 48, generator=torch.Generator().manual_seed(1))
    for name, kind, use in [
        *((name, Net, use) for name, use in USES.items()),
        ("aux", WithAuxiliaryLoss, _in_training),
        ("complex", WithComplexWeight, _unfreeze_and_step),
    ]:
        whole = rerandomised(kind()).requires_grad_(False)
        results[name] = use(sw.parallelize(whole, mesh=mesh), x.clone()), use(whole, x.clone())
    model = sw.parallelize(Net(), mesh=mesh)
    model.load_state_dict(model.state_dict())
    first_state = rank_context().world.broadcast_object(model.state_dict())
    return results, [_refusal(lambda: model.load_state_dict(first_state)), _refusal(lambda: copy.deepcopy(model))]
