"""Whatever the caller has switched on, patched or edited reaches the ranks, or the call raises."""

import functools
import gc

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode
from transformers import DynamicCache
from transformers.loss import loss_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import shardwise as sw
from shardwise.autoshard.handle.handle import client_of
from support import branching, custom, zoo
from support.branching import Stack, build, inputs
from support.models import PROMPT, assert_close, tiny

X, IDS = inputs(), torch.tensor([PROMPT])


@pytest.fixture(scope="module")
def llama():
    with sw.parallelize(whole := tiny().requires_grad_(False), tp=2) as handle:
        yield handle, whole


@pytest.fixture(scope="module")
def stack():
    with sw.parallelize(whole := build(Stack).requires_grad_(False), tp=2) as handle:
        yield handle, whole


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


def test_autocast(llama):
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = (each(IDS).logits for each in llama)
    assert ours.dtype == theirs.dtype == torch.bfloat16
    assert_close(ours.float(), theirs.float(), 3e-2)
    assert_close(*(each(IDS).logits for each in llama))


def test_the_default_dtype_and_the_grad_mode(stack):
    handle, _ = stack
    torch.set_default_dtype(torch.float64)
    try:
        assert handle.modes() == (True, torch.float64)
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.no_grad():
        assert handle.modes() == (False, torch.float32)


@pytest.mark.parametrize(
    ("switch", "message"),
    [
        (lambda: nn.modules.module.register_module_forward_hook(lambda *_: None), "global forward hook"),
        (lambda: nn.modules.module.register_module_forward_pre_hook(lambda *_: None), "global forward hook"),
        (torch.overrides.BaseTorchFunctionMode, "BaseTorchFunctionMode is active"),
        (lambda: FlopCounterMode(display=False), "in this process"),
        (torch.autograd.forward_ad.dual_level, "Forward-mode"),
    ],
)
def test_hooks_and_modes_are_refused(switch, message, llama):
    with switch(), pytest.raises(sw.ShardwiseError, match=message):
        llama[0](IDS)
    with torch.device("cpu"):
        assert_close(*(each(IDS).logits for each in llama))


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (functional, "scaled_dot_product_attention"),
        (functional, "linear"),
        (torch, "rsqrt"),
        (torch.Tensor, "mean"),
        (torch.Tensor, "__mul__"),
        (functional, "cross_entropy"),
        (loss_utils, "fixed_cross_entropy"),
        (nn.Linear, "forward"),
        (modeling_llama.LlamaMLP, "forward"),
        (modeling_llama.LlamaRMSNorm, "__call__"),
        (modeling_llama, "rotate_half"),
        (DynamicCache, "update"),
    ],
)
def test_a_patch_after_loading_is_refused(owner, name, llama, monkeypatch):
    with monkeypatch.context() as patches:
        patches.setattr(owner, name, doubled(getattr(owner, name)))
        with pytest.raises(sw.ShardwiseError, match=f"{name} has been replaced"):
            llama[0](IDS)
    assert_close(*(each(IDS).logits for each in llama))


def test_a_replaced_attention_function_is_refused_and_an_unused_patch_is_not(llama, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "mean", torch.Tensor.mean)  # as after a patch that was undone by hand
    monkeypatch.setattr(functional, "conv3d", doubled(functional.conv3d))
    assert_close(*(each(IDS).logits for each in llama))
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", modeling_llama.eager_attention_forward)
    with pytest.raises(sw.ShardwiseError, match=r"'sdpa'\] has been replaced"):
        llama[0](IDS)


def test_a_replaced_loss_and_a_reloaded_function_are_refused(llama, monkeypatch):
    with monkeypatch.context() as patches, pytest.raises(sw.ShardwiseError, match=r"'ForCausalLM'\] has been replaced"):
        patches.setitem(loss_utils.LOSS_MAPPING, "ForCausalLM", doubled(loss_utils.ForCausalLMLoss))
        llama[0](IDS, labels=IDS)
    monkeypatch.setattr(modeling_llama.rotate_half, "__code__", (lambda x: x).__code__)
    with pytest.raises(sw.ShardwiseError, match="rotate_half has been replaced"):
        llama[0](IDS)


@pytest.mark.parametrize(("owner", "name"), [(functional, "gelu"), (branching.Mlp, "forward")])
def test_a_patch_before_loading_is_refused(owner, name, monkeypatch):
    monkeypatch.setattr(owner, name, doubled(getattr(owner, name)))
    with pytest.raises(sw.ShardwiseError, match=f"{name} has been replaced"):
        sw.parallelize(build(Stack), tp=1)


@pytest.mark.parametrize(("owner", "name"), [(branching, "SCALE"), (branching.Mlp, "gain")])
def test_global_values_reach_the_ranks(owner, name, stack, monkeypatch):
    before = stack[0](X)
    with monkeypatch.context() as patches:
        patches.setattr(owner, name, 3.0)
        assert_close(*(each(X) for each in stack))
    assert_close(stack[0](X), before)


CELL = """
def helper(x, by={}):
    return x * by
"""
NOTEBOOK = """
import functools
from support.branching import Stack

@functools.cache
def ramp(n):
    return n / 10

class Net(Stack):
    def forward(self, x):
        return helper(super().forward(x)) + ramp(len(x))
"""


@torch.no_grad()
def test_a_notebooks_cached_function_and_a_cell_that_is_run_again():
    exec(NOTEBOOK, names := {"__name__": "__main__"})
    exec(CELL.format(2), names)
    with sw.parallelize(whole := build(names["Net"]), tp=1) as handle:
        exec(CELL.format(2), names)
        assert_close(handle(X), whole(X))
        exec(CELL.format(3), names)
        with pytest.raises(sw.ShardwiseError, match="helper has been replaced"):
            handle(X)


def test_the_environment_and_edits_that_count_no_version(stack, monkeypatch):
    def run(model):
        return model.shifted(x := X.clone()), x

    monkeypatch.setattr(branching, "SHIFT", torch.zeros(16))
    for gain in ("2", "3", None):
        monkeypatch.setenv("TEST_GAIN", gain) if gain else monkeypatch.delenv("TEST_GAIN")
        branching.SHIFT.data.add_(1)
        assert_close(*map(run, stack))


def test_a_backward_pass_to_a_global_tensor_is_refused(stack, monkeypatch):
    monkeypatch.setattr(branching, "SHIFT", torch.ones(16, requires_grad=True))
    with pytest.raises(sw.ShardwiseError, match="cannot flow through a handle"):
        (stack[0].shifted(X.clone()).sum() + branching.SHIFT.sum()).backward()


@torch.no_grad()
def test_values_that_were_set_before_loading_or_that_a_local_class_closes_over(monkeypatch):
    shift = {"by": 1.0}

    class Shifted(Stack):
        def forward(self, x):
            return super().forward(x) + shift["by"]

    monkeypatch.setattr(branching, "SCALE", 3.0)
    with sw.parallelize(whole := build(Shifted), tp=1) as handle:
        assert_close(handle(X), whole(X))
        shift["by"] = 2.0
        assert_close(handle(X), whole(X))


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.norm.weight.data.mul_(2),
        lambda model: nn.init.constant_(model.norm.bias, 0.5),
        lambda model: model.norm.weight.numpy().__setitem__(3, 7),
        lambda model: setattr(model.norm.weight, "data", torch.arange(16.0)),
        lambda model: model.layers[0].offsets.append(0.25),
    ],
)
def test_edits_in_place_reach_the_ranks(edit, stack):
    before = stack[1](X)
    for each in stack:
        edit(each)
    assert not torch.allclose(stack[1](X), before)
    assert_close(*(each(X) for each in stack))


def test_a_weight_that_is_kept_can_be_edited_later_and_is_saved(stack, tmp_path):
    handle, whole = stack
    kept = handle.norm.weight.data[2:]
    for _ in range(2):
        handle(X)
        kept.add_(1)
        whole.norm.weight[2:].add_(1)
    handle.save(tmp_path / "saved")
    assert_close(load_file(tmp_path / "saved/model.safetensors")["norm.weight"], whole.norm.weight)
    del kept
    gc.collect()
    handle(X)
    assert "weight" not in [each.name for each in client_of(handle)._copies._copies]


def test_an_edit_of_an_outdated_copy_is_refused(stack):
    handle, _ = stack
    calls = handle.calls
    handle.count()
    calls.add_(5)
    with pytest.raises(sw.ShardwiseError, match="edit of calls was not made"):
        handle(X)
    assert handle.calls == 1


def test_arguments_that_the_module_changes(stack):
    def twice(model):
        x, memory, generator = X.clone(), {}, torch.Generator().manual_seed(0)
        for _ in range(2):
            model.fill(x, memory, generator=generator)
        return x, memory

    assert_close(*map(twice, stack))


def test_a_backward_pass_through_a_handle_is_refused(stack):
    handle, whole = stack
    x = X.clone().requires_grad_()
    output = handle(x)
    assert_close(output.add_(1).detach(), whole(X) + 1)
    with pytest.raises(sw.ShardwiseError, match="cannot flow through a handle"):
        (output.sum() + x.square().sum()).backward()
    x.grad = None
    (handle(x.detach()).sum() + x.square().sum()).backward()
    assert_close(x.grad, 2 * X)


def test_a_cache_remembers_that_it_depends_on_such_an_input(llama):
    prefix = torch.randn(1, 3, 64, requires_grad=True)
    cache = llama[0](inputs_embeds=prefix).past_key_values
    with pytest.raises(sw.ShardwiseError, match="cannot flow through a handle"):
        (llama[0](IDS, past_key_values=cache, labels=IDS).loss + prefix.sum()).backward()


def test_an_llm_on_a_models_own_code(tmp_path, monkeypatch):
    (whole := zoo.build("olmo2")).save_pretrained(tmp_path)
    with sw.LLM(tmp_path, tp=1) as llm:
        with torch.autocast("cpu"), pytest.raises(sw.ShardwiseError, match="autocast"):
            llm.logits(PROMPT)
        assert_close(llm.logits(PROMPT), whole(IDS).logits[0].detach())
        monkeypatch.setattr(kind := type(whole.model.layers[0].mlp), "forward", doubled(kind.forward))
        with pytest.raises(sw.ShardwiseError, match="forward has been replaced"):
            llm.generate(PROMPT, max_tokens=1)


def test_a_module_that_reads_an_enum():
    whole, x = zoo.rerandomised(custom.Switched()), torch.ones(2, 48)
    with sw.parallelize(whole, tp=1) as handle:
        assert_close(handle(x), whole(x))
