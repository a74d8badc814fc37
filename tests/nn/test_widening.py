"""16-bit products on a CPU that has no instructions for them."""

from unittest import mock

import pytest
import torch

import shardwise as sw
from shardwise.nn import float32_matmul
from support.finetuning import batch_for, build

pytestmark = pytest.mark.slow


def test_products_run_in_float32_with_the_same_results():
    whole, batch = build("llama").bfloat16(), batch_for("llama")
    whole.set_attn_implementation("sdpa")

    def gradients(model):
        (loss := model(**batch).loss).backward()
        return loss.detach(), torch.cat([each.grad.flatten() for each in model.parameters()]).float()

    def run():
        widened = set()

        def noting(tensor):
            widened.add(tuple(tensor.shape))
            return tensor.to(torch.float32)

        with mock.patch.multiple(float32_matmul, slow_dtypes=lambda: {torch.bfloat16}, _MOST_WIDENED=4000):
            model = sw.parallelize(whole, mesh=sw.Mesh()).train().requires_grad_()
            with mock.patch.object(torch.Tensor, "float", noting):
                return *gradients(model), widened

    [(loss, ours, widened)], (expected, theirs) = sw.launch(run, ranks=1), gradients(whole)
    assert {(65, 96), (96, 65), (5, 4, 13, 16)} <= widened  # activations in both passes, and attention's queries
    torch.testing.assert_close(loss, expected, rtol=1e-2, atol=0)
    assert (ours - theirs).norm() < 0.03 * theirs.norm()
