"""`load` and `parallelize` on host devices, through the real rank process."""

import random
import re

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional

import shardwise as sw
from shardwise.autoshard.modules.outputs import tensors_in
from shardwise.autoshard.modules.skeleton import Skeleton
from shardwise.autoshard.planner import Planner
from shardwise.config import Options
from shardwise.sharding.plan import read_plan
from support import custom, tokenizers, zoo
from support.models import saved
from support.traced import (
    Trier,
    catches_the_error,
    counts_in_integers,
    meets_corner_cases,
    pools_and_resizes,
    sorts_ties,
    writes_through_views,
    writes_within_torch,
)
from support.xla import assert_listed_in

pytestmark = pytest.mark.slow

TEXT, IMAGE = zoo.inputs_for("text"), zoo.inputs_for("image")
X = torch.randn(2, 5, 48, generator=torch.Generator().manual_seed(0))


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    ours, theirs = list(tensors_in(ours)), list(tensors_in(theirs))
    assert theirs
    torch.testing.assert_close(ours, [each.detach() for each in theirs], atol=1e-4, rtol=1e-4)


def assert_only_all_reduces(program, count):
    collectives = re.findall(r"stablehlo\.(all_\w+|collective_\w+|reduce_scatter|send|recv)", program.read_text())
    assert collectives == ["all_reduce"] * count


def assert_half_of_the_layers(handle, model):
    sizes = {name: each.nbytes for name, each in (*model.named_parameters(), *model.named_buffers())}
    in_layers = sum(size for name, size in sizes.items() if re.search(r"\.layers?\.\d", name))
    assert [rank.device for rank in handle.ranks] == ["xla:0", "xla:1"]
    assert len({rank.pid for rank in handle.ranks}) == 1
    for rank in handle.ranks:
        assert 0.5 * in_layers < rank.weight_bytes < sum(sizes.values()) - 0.48 * in_layers


@pytest.mark.exhaustive
def test_clip_matches_on_two_devices(tmp_path):
    model, programs = zoo.build("clip", causal=False), tmp_path / "programs"
    with sw.load(saved(model, tmp_path / "clip"), tp=2, devices="xla", dump_programs=programs) as handle:
        assert_same(handle(**TEXT, **IMAGE), model(**TEXT, **IMAGE))
        assert_half_of_the_layers(handle, model)
        assert_same(handle.get_image_features(**IMAGE), model.get_image_features(**IMAGE))
        assert handle.logit_scale == model.logit_scale
    [program] = programs.glob("CLIPModel.get_image_features-3x3x32x32-*.mlir")
    assert_only_all_reduces(program, 2 * 2 + 1)  # two for each layer, and the table of positions
    assert_listed_in(programs)


def test_vit_matches_on_two_devices_and_follows_its_config(tmp_path):
    model = zoo.build("vit", causal=False, num_hidden_layers=1)
    with sw.load(saved(model, tmp_path), tp=2, devices="xla") as handle:
        assert_same(handle(**IMAGE), model(**IMAGE))
        assert_half_of_the_layers(handle, model)
        handle.config.output_hidden_states = True
        assert_same(handle(**IMAGE), model(**IMAGE, output_hidden_states=True))
        handle.config.return_dict = False
        with pytest.raises(ValueError, match="size"):
            handle(pixel_values=torch.zeros(1, 3, 16, 16))
        handle.config.return_dict = True  # the failed call had told the rank otherwise
        assert_same(handle(**IMAGE), model(**IMAGE, output_hidden_states=True))


def test_a_decoder_in_bfloat16_runs_without_its_cache():
    model = zoo.build("llama", num_hidden_layers=1)
    with sw.parallelize(model, tp=2, devices="xla", dtype="bfloat16") as handle:
        with pytest.raises(sw.ShardwiseError, match="generate cannot run through a handle on XLA"):
            handle.generate(**TEXT)
        with pytest.raises(sw.ShardwiseError, match=r"returns a cache\. Pass use_cache=False"):
            handle(**TEXT)
        logits, exact = handle(**TEXT, use_cache=False).logits, model(**TEXT).logits
    assert logits.dtype == torch.bfloat16
    assert (logits - exact).norm() < 2 * (model.bfloat16()(**TEXT).logits - exact).norm()


@pytest.fixture(scope="module")
def bert():
    return zoo.build(
        "bert", causal=False, num_hidden_layers=1, num_attention_heads=4, vocab_size=tokenizers.VOCABULARY + 1
    )


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    return tmp_path_factory.mktemp("programs")


@pytest.fixture(scope="module")
def bert_on_three(bert, programs, tmp_path_factory):
    with sw.load(saved(bert, tmp_path_factory.mktemp("bert")), tp=3, devices="xla", dump_programs=programs) as ours:
        yield ours


def test_one_program_serves_any_ids_and_any_padding(bert_on_three, bert, programs):
    assert bert_on_three.plan.sharded_fraction == 1
    unpadded = {"input_ids": TEXT["input_ids"] + 50, "attention_mask": torch.ones_like(TEXT["attention_mask"])}
    for inputs in (unpadded, TEXT, TEXT | {"attention_mask": unpadded["attention_mask"].tril(9)}):
        assert_same(bert_on_three(**inputs), bert(**inputs))
    [program] = programs.glob("BertForMaskedLM.forward-3x23-3x23-*.mlir")
    assert "f64" not in program.read_text()
    tables = sum(
        len(region.styled("embedding", "gathered")) for region in read_plan(bert_on_three.plan).regions.values()
    )
    assert_only_all_reduces(program, 2 + tables)
    assert_listed_in(programs)


@pytest.mark.parametrize("wrong", [-1, tokenizers.VOCABULARY + 1, 2**32 + 5])
def test_an_id_outside_the_table_is_refused(bert_on_three, wrong):
    ids = TEXT["input_ids"].clone()
    ids[2, 7] = wrong
    with pytest.raises(ValueError, match=f"index {wrong} is outside"):
        bert_on_three(**TEXT | {"input_ids": ids})


def test_parts_can_be_called_and_captured(bert_on_three, bert):
    x, name = torch.randn(1, 4, 96), "bert.encoder.layer.0"
    assert_same(bert_on_three.bert.encoder.layer[0](x), bert.bert.encoder.layer[0](x))
    captured = sw.debug.capture(bert_on_three, **TEXT, names=name)
    assert_same(captured[name], bert.bert(**TEXT).last_hidden_state)


def test_what_would_be_one_devices_part_is_refused(bert_on_three):
    with pytest.raises(sw.ShardwiseError, match="from inside a split region"):
        sw.debug.capture(bert_on_three, **TEXT, names="bert.encoder.layer.0.intermediate.dense")
    with pytest.raises(ValueError, match="output_attentions is not supported"):
        bert_on_three(**TEXT, output_attentions=True)
    with pytest.raises(sw.ShardwiseError, match="train needs the module itself"):
        bert_on_three.train()


def test_save_leaves_the_padding_out(bert_on_three, bert, tmp_path):
    bert_on_three.save(tmp_path / "saved")
    reloaded = transformers.BertForMaskedLM.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(reloaded.state_dict(), bert.state_dict(), atol=0, rtol=0)


@pytest.mark.exhaustive
def test_an_embedder_runs_a_padded_batch_of_bert(tmp_path):
    model = zoo.build("bert", causal=False, num_hidden_layers=1, vocab_size=tokenizers.VOCABULARY).bert
    model.pooler = transformers.models.bert.modeling_bert.BertPooler(model.config)
    tokenizers.byte_level().save_pretrained(saved(model, tmp_path))
    inputs = [[0, 6, 7, 8, 9], [0, 4, 3, 8]]
    with sw.LLM(tmp_path, tp=2, devices="xla") as embedder:
        vectors = [each.embedding for each in embedder.embed(inputs)]
    means = torch.cat([model(torch.tensor([ids])).last_hidden_state.mean(1) for ids in inputs])
    assert_same(functional.normalize(torch.tensor(vectors)), functional.normalize(means))


@pytest.fixture(scope="module")
def trier():
    return zoo.rerandomised(Trier())


@pytest.fixture(scope="module")
def trier_on_three(trier):
    with sw.parallelize(trier, tp=3, devices="xla", example_inputs=X) as handle:
        yield handle


def test_fused_normed_and_full_width_regions_are_padded(trier_on_three, trier):
    regions = read_plan(trier_on_three.plan).regions
    assert len(regions) == 3 and regions["normed.down"].norms and regions["fixed.down"].full_width
    assert_same(trier_on_three(X), trier(X))
    widest, *others = trier_on_three.plan.bytes_per_rank
    assert max(others) < widest
    assert [rank.weight_bytes for rank in trier_on_three.ranks] == [widest] * 3


@pytest.mark.parametrize(
    "function",
    [writes_through_views, writes_within_torch, counts_in_integers, pools_and_resizes, sorts_ties, meets_corner_cases],
)
def test_operations_mean_what_they_do_in_torch(trier_on_three, function):
    ours, theirs = list(tensors_in(trier_on_three(X.clone(), function))), list(tensors_in(function(None, X.clone())))
    assert_same(ours, theirs)
    assert all(a.equal(b) for a, b in zip(ours, theirs, strict=True) if not a.is_floating_point())


@pytest.mark.parametrize("divide", [lambda _, x, y: x // y, lambda _, x, y: x % y, lambda _, x, y: x.fmod(y)])
def test_an_integer_division_by_zero_is_refused(trier_on_three, divide):
    x = torch.tensor([7, -7])
    assert trier_on_three(x, divide, torch.tensor([2, -3])).equal(divide(None, x, torch.tensor([2, -3])))
    with pytest.raises(ValueError, match="by zero"):
        trier_on_three(x, divide, torch.tensor([2, 0]))


def test_plain_arguments_and_shapes_choose_the_program(trier_on_three):
    def scaled(_, x, factor):
        return x * torch.as_tensor(factor)

    ids = torch.tensor([2**40 + 1, -3])
    for x, factor in [(ids, 1), (ids, 1.0), (ids, 2), (ids[:1], 2), (ids, np.array(3)), (ids, np.array(4))]:
        torch.testing.assert_close(trier_on_three(x, scaled, factor), scaled(None, x, factor), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda _, x: x if x.sum() > 0 else -x, "depend on a tensor's values"),
        (lambda _, x: x[x > 0], "depend on a tensor's values"),
        (lambda _, x: torch.tensor(x.tolist()), "depend on a tensor's values"),
        (lambda _, x: torch.from_numpy(x.numpy()), "depend on a tensor's values"),
        (catches_the_error, "depend on a tensor's values, in catches_the_error at .*traced.py"),
        (lambda _, x: x + torch.rand_like(x), "it uses aten.rand"),
        (lambda _, x: x.as_strided((2, 2), (1, 1)), "it uses aten.as_strided"),
        (lambda _, x: x * random.random(), "draws random numbers"),
        (lambda self, x: x * self.generator.random(), "it changes generator"),
        (lambda self, x: setattr(self, "calls", self.calls + 1) or x, "it changes calls"),
        (lambda self, x: self.seen.append(1) or x, "it changes seen"),
        (lambda self, x: x + self.total.add_(1), "it changes total"),
        (lambda self, x: x + self.plain.add_(1), "aten.add_"),
        (lambda self, x: x + self.plain[0].add_(1), "aten.add_"),
        (lambda self, x: self.normed.up(x).sum(-1), "from inside a split region"),
    ],
)
def test_what_no_program_can_do_is_refused(trier_on_three, trier, function, reason):
    with pytest.raises(sw.ShardwiseError, match=f"Trier.forward cannot run on XLA devices: .*{reason}"):
        trier_on_three(X, function)
    assert_same(trier_on_three(X), trier(X))


def test_an_unprobed_branch_autocast_and_an_edited_weight_are_refused(trier_on_three):
    with pytest.raises(sw.ShardwiseError, match="among example_inputs"):
        trier_on_three(X, lambda self, x: self.normed.down(self.normed.up(x).softmax(-1)))
    with torch.autocast("cpu"), pytest.raises(sw.ShardwiseError, match="autocast does not reach"):
        trier_on_three(X)
    trier_on_three.total.add_(1)
    with pytest.raises(sw.ShardwiseError, match="total was edited"):
        trier_on_three(X)


def test_an_argument_that_a_program_changes(trier_on_three):
    x = X.clone()
    assert_same((trier_on_three(x, lambda _, x: x.mul_(2) + 1), x), (2 * X + 1, 2 * X))


def test_a_region_that_cannot_be_padded_stays_whole(caplog):
    module = Skeleton.of(zoo.build("mixtral", num_hidden_layers=1), "auto").module
    plan = Planner(module, {}, Options(devices="xla")).plan(3)
    assert "model.layers.0.self_attn.o_proj" in plan.regions
    assert "XLA devices need equal shapes" in plan.reasons["model.layers.0.mlp.experts.down_proj"]
    assert "holds all of model.layers.0.mlp.experts:" in caplog.text


def test_heads_that_share_one_fused_kv_head_are_padded():
    module = Skeleton.of(zoo.build("gpt_bigcode", n_layer=1), "auto").module
    assert Planner(module, {}, Options(devices="xla")).plan(4).sharded_fraction == 1


def test_int8_is_refused():
    with pytest.raises(ValueError, match="only LLM takes quantized"):
        sw.parallelize(custom.Mlp(), tp=2, devices="xla", quantize="int8")
