"""A handle whose matrices are large enough for the kernels."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

import shardwise as sw
from shardwise.autoshard.handle.save import whole_tensors
from shardwise.autoshard.protocol.messages import READS_ONLY_TOKENS
from shardwise.autoshard.worker.padding import PaddingSkipper
from shardwise.autoshard.worker.weight_reader import WeightReader
from shardwise.distributed.collectives.subgroups import Single
from shardwise.sharding.plan import read_plan
from shardwise.tensors.torch_arrays import read_tensor
from support import zoo
from support.held import filled
from support.models import assert_close
from support.rounding import with_rounded_linears

IDS = torch.randint(3, 50, (3, 11), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(11) < torch.tensor([[11], [4], [7]])).long()


def classifier(family, width=256):
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = AutoConfig.for_model(family, vocab_size=50, max_position_embeddings=32, pad_token_id=1, **sizes)
    config.embedding_size = width + 32
    return zoo.rerandomised(AutoModelForSequenceClassification.from_config(config)).requires_grad_(False)


@pytest.mark.slow
def test_weights_are_still_read_edited_and_saved(tmp_path):
    whole = classifier("electra")
    with sw.parallelize(whole, tp=2) as model:
        for _ in range(2):
            assert_close(model(IDS, attention_mask=MASK).logits, whole(IDS, attention_mask=MASK).logits, 1e-3)
            assert_close(model(input_ids=IDS, attention_mask=MASK).logits, whole(IDS, MASK).logits, 1e-3)
        assert torch.equal(model.electra.embeddings_project.weight, whole.electra.embeddings_project.weight)
        for name in ("bias", "weight"):
            for each in (model, whole):
                getattr(each.electra.embeddings_project, name)[:100] *= -2
            assert_close(model(IDS).logits, whole(IDS).logits, 1e-3)
        model.save(tmp_path)
    assert_close(type(whole).from_pretrained(tmp_path).state_dict(), whole.state_dict(), 0)


@torch.no_grad()
def test_gradients_and_autocast():
    whole, x = zoo.rerandomised(torch.nn.Linear(256, 256)), torch.randn(3, 256)
    dense, quantized = filled(whole, dense=[torch.float32]), filled(whole, "int8")
    assert dense.weight.held.is_packed
    with torch.autocast("cpu"):
        assert_close(quantized(x), whole(x), 0.1)
        assert quantized.weight.held._unpacked is None
    with torch.enable_grad():
        for each in (dense, whole):
            each.requires_grad_()(x).square().sum().backward()
    assert_close(dense.weight.grad, whole.weight.grad)


@torch.no_grad()
def test_an_outlier_does_not_coarsen_the_other_inputs():
    whole = zoo.rerandomised(torch.nn.Sequential(torch.nn.LayerNorm(40), torch.nn.Linear(40, 24)))
    whole[0].weight[[5, 37]], whole[1].weight[:, [5, 37]] = 500, 0
    model, x = filled(whole.bfloat16(), "int8"), torch.randn(9, 40).bfloat16()
    expected = with_rounded_linears(whole)
    assert (model(x) - expected(x)).norm() < 0.02 * expected(x).norm()
    plan = read_plan(sw.plan(whole, tp=1, quantize="int8"))
    reader = WeightReader(model, 0)
    saved = whole_tensors(plan, lambda asked: [reader.answer(asked)], widen=True)[0]["1.weight"]
    assert_close(read_tensor(saved, [(range(24),), (range(40),)], torch.bfloat16), expected[1].weight, 0)


def count_rows(model):
    """Of each product from now on."""
    counts, kernels = [], next(each.held.kernels for each in model.parameters() if hasattr(each, "held"))
    multiply, multiply_chosen = kernels.multiply, kernels.multiply_chosen
    kernels.multiply = lambda x, *others: counts.append(len(x)) or multiply(x, *others)
    kernels.multiply_chosen = lambda *given: counts.append(int((given[2] == 0).sum())) or multiply_chosen(*given)
    return counts


@pytest.mark.parametrize(("family", "skips"), [("bert", True), ("fnet", False), ("convbert", False)])
@pytest.mark.parametrize("classifies", [True, False])
@torch.no_grad()
def test_padding_is_left_out_only_if_no_result_depends_on_it(family, skips, classifies):
    whole = classifier(family, 32) if classifies else classifier(family, 32).base_model
    model = filled(whole, "int8")
    inputs, seen = {"input_ids": IDS, "attention_mask": MASK}, ... if classifies else MASK.bool()
    expected, skipper, counts = model(**inputs)[0], PaddingSkipper(model, Single()), count_rows(model)
    for _ in range(2):
        counts.clear()
        assert_close(skipper.call((), inputs | {READS_ONLY_TOKENS: not classifies})[0][seen], expected[seen])
    assert max(counts) == (MASK.sum() if skips else MASK.numel())
    assert_close(skipper.call((), inputs)[0], expected)


@torch.no_grad()
def test_a_table_with_as_many_rows_as_the_batch_has_no_padding():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "pooler_hidden_size": 32, "num_attention_heads": 4}
    positions = {"relative_attention": True, "position_buckets": 8, "share_att_key": True, "pos_att_type": ["c2p"]}
    config = AutoConfig.for_model("deberta-v2", vocab_size=50, num_hidden_layers=1, **sizes, **positions)
    model = filled(zoo.rerandomised(AutoModelForSequenceClassification.from_config(config)), "int8")
    ids, skipper = IDS.repeat(1, 2)[:, :16], PaddingSkipper(model, Single())  # the table has 16 positions
    mask = (torch.arange(16) < torch.tensor([[3], [5], [4]])).long()
    for rows in (2, 2, 1):
        inputs = {"input_ids": ids[:rows], "attention_mask": mask[:rows]}
        assert_close(skipper.call((), inputs)[0], model(**inputs)[0])


def test_products_from_several_threads():
    whole, inputs = zoo.rerandomised(torch.nn.Linear(512, 512)), torch.randn(40, 100, 512)
    model = filled(whole, dense=[torch.float32])
    with ThreadPoolExecutor(4) as threads:
        assert_close(torch.stack(list(threads.map(torch.no_grad()(model), inputs))), whole(inputs).detach(), 1e-3)
