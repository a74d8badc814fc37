"""Weights that a backend holds, as a model's own code sees them."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from shardwise.autoshard.modules.held_weight import HeldWeight
from shardwise.autoshard.modules.skeleton import weight_bytes
from shardwise.autoshard.worker.weight_reader import WeightReader
from support import zoo
from support.cuda import DEVICE
from support.held import filled, kernels_of
from support.models import PROMPT, assert_close, tiny

USES = {
    "linear": lambda x, w, b: functional.linear(x, w, b),
    "keywords": lambda x, w, b: functional.linear(input=x[0, 0], weight=w.to(x.dtype)),
    "no rows": lambda x, w, b: functional.linear(x[:0], w, b).sum(0),
    "wide bias": lambda x, w, b: functional.linear(x[0], w, b.expand(5, -1)),
    "transposed": lambda x, w, b: x @ w.T + torch.matmul(x, w.transpose(-1, 0)) + x[0].mm(w.t()),
    "addmm": lambda x, w, b: torch.addmm(b, x[0], w.mT),
    "look-up": lambda x, w, b: functional.embedding(torch.tensor([[3, 0], [20, 3]]), w),
}
OTHER_USES = {
    "backwards": lambda x, w, b: b @ w,
    "scaled": lambda x, w, b: torch.addmm(b, x[0], w.T, alpha=2),
    "sliced": lambda x, w, b: functional.linear(x, w[:4]),
    "doubled": lambda x, w, b: functional.linear(x.double(), w.double()),
    "written": lambda x, w, b: (w[0].zero_(), w.data.mul_(2), functional.linear(x, w))[-1],
}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("use", [*USES, *OTHER_USES])
@torch.no_grad()
def test_any_use_gives_torchs_result(use, backend):
    whole, x = zoo.rerandomised(nn.Linear(40, 21)), torch.randn(2, 5, 40)
    layer = filled(whole, backend=backend, in_engine=True)
    run = (USES | OTHER_USES)[use]
    assert_close(run(x, layer.weight, layer.bias), run(x, whole.weight, whole.bias))
    assert use not in USES or layer.weight.held.is_packed


WRITES = {
    "row": lambda w: w[0].zero_(),
    "view of a view": lambda w: w.view(-1)[:4].detach().data.mul_(2),
    "chunk": lambda w: w.chunk(2)[1].__setitem__(0, 1),
    "contiguous": lambda w: w.contiguous().__itruediv__(2),
    "out": lambda w: torch.ones(40, out=w[0]),
    "init": lambda w: nn.init.uniform_(w),
    "inplace": lambda w: functional.relu(w, inplace=True),
    "numpy": lambda w: w.detach().numpy().fill(0),
    "numpy of a row": lambda w: np.asarray(w[0]).fill(0),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_quantized_weight_is_refused_before_it_happens(write, mode):
    weight = filled(zoo.rerandomised(nn.Linear(40, 21)), "int8").weight
    with mode():
        before = weight.clone()
        with pytest.raises(ValueError, match=r"cannot be changed in place|read-only"):
            WRITES[write](weight)
        assert torch.equal(weight.clone(), before)
        assert torch.equal(torch.zeros(40).add_(weight[1]), before[1])
        for own in (weight[1].clone(), copy.deepcopy(weight[1]), pickle.loads(pickle.dumps(weight[1]))):
            assert torch.equal(own.mul_(2), 2 * before[1])


@pytest.mark.parametrize("family", ["gpt2", "olmo2", "falcon"])
@torch.no_grad()
def test_in_the_engine_a_16_bit_model_computes_in_float32(family):
    whole, inputs = zoo.build(family).bfloat16(), zoo.inputs_for("text")
    model = filled(whole, in_engine=True)
    assert model.dtype == torch.float32
    assert_close(model(**inputs).logits, copy.deepcopy(whole).float()(**inputs).logits, 2e-2)
    assert isinstance(model.get_input_embeddings().weight, HeldWeight)
    assert all(each.held.is_packed for each in model.parameters() if isinstance(each, HeldWeight))
    assert weight_bytes(model) == weight_bytes(whole)
    assert {each.dtype for each in WeightReader(model, 0).answer({0: None}).values()} == {"bfloat16"}


# Gated; transposed, interleaved and biased; ungated; and two kinds outside transformers' interface
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "nemotron_h", "llama4_text", "jetmoe"])
@torch.no_grad()
def test_stacked_experts_stay_in_the_backend(family):
    whole, inputs = zoo.build(family) if family == "jetmoe" else tiny(family), {"input_ids": torch.tensor([PROMPT])}
    model = filled(whole, in_engine=True)
    assert_close(model(**inputs).logits, whole(**inputs).logits)
    stacks = [each for name, each in model.named_parameters() if each.ndim == 3 and "conv" not in name]
    assert stacks
    assert all(each.held.is_packed for each in stacks)


@pytest.mark.parametrize(
    ("backend", "threads"), [("cpu", 1), ("cpu", 3), ("reference", 1), pytest.param("cuda", 1, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("rows", [2, 20, pytest.param(400, marks=pytest.mark.exhaustive)])
def test_each_row_is_multiplied_by_its_own_matrix(backend, threads, rows):
    kernels, device = kernels_of(backend, threads=threads), DEVICE if backend == "cuda" else "cpu"
    weights, x, choices = torch.randn(3, 37, 40), torch.randn(rows, 40), 2 * torch.randint(2, (rows,))
    stack = [kernels.backend.matrix((37, 40), [each.numpy()], None) for each in weights]
    product = kernels.multiply_chosen(x.to(device), stack, choices.to(device))
    assert_close(product.cpu(), torch.einsum("ri,roi->ro", x, weights[choices]))
    bias = torch.randn(37)
    assert_close(kernels.multiply(x.to(device), stack[1], bias.to(device)).cpu(), x @ weights[1].T + bias)
