"""One network, of torch's layers or of the parallel ones."""

import torch
from torch import nn

import shardwise as sw


class Net(nn.Module):
    def __init__(self, parallel):
        super().__init__()

        def layer(kind, *sizes, **options):
            if parallel:
                return getattr(sw.nn, kind)(*sizes, **options)
            return (nn.Embedding if "Embedding" in kind else nn.Linear)(*sizes)

        self.table = layer("ParallelEmbedding", 11, 7, 5)
        self.heads = layer("ColumnParallelLinear", 7, 20, gather_output=False, head_size=4)
        self.row = layer("RowParallelLinear", 20, 7, input_is_parallel=True, head_size=4)
        self.narrow = layer("ColumnParallelLinear", 7, 2)
        self.row_of_whole = layer("RowParallelLinear", 2, 7)
        self.head = layer("ColumnParallelLinear", 7, 11, False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        x = self.table(ids)
        x = x + self.row(self.heads(x).unflatten(-1, (-1, 4)).softmax(-1).flatten(-2))
        return self.head(x + self.row_of_whole(self.narrow(x).softmax(-1)))


def step(model):
    output = model(torch.arange(22).view(2, 11) * 3 % 11)
    output.sin().sum().backward()
    return output.detach(), {name: each.grad for name, each in model.named_parameters()}


def message_of(action):
    try:
        action()
    except sw.ShardwiseError as error:
        return str(error)
    return "no error"


def on_rank(state):
    torch.manual_seed(sw.Mesh().rank)
    loaded, model = Net(parallel=True), Net(parallel=True)
    fresh = {name: each.clone() for name, each in model.state_dict().items()}
    loaded.load_state_dict(state)
    model.load_state_dict(loaded.state_dict())
    output, gradients = step(model)
    actions = [
        lambda: model.load_state_dict(model.state_dict() | {"table.local_range": torch.tensor([1, 5])}),
        lambda: model.load_state_dict(state | {"table.weight": torch.zeros(12, 7)}),
        lambda: model.row(torch.zeros(20)),
        lambda: sw.nn.ColumnParallelLinear(4, 10, head_size=4),
        lambda: model(torch.tensor([11])),
        lambda: sw.Mesh(tp=2),
    ]
    ranges = {name: layer.local_range for name, layer in model.named_children()}
    errors = list(map(message_of, actions))
    return {"output": output, "gradients": gradients, "ranges": ranges, "fresh": fresh, "errors": errors}
