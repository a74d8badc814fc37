"""Saving a model that keeps its own forward, from what its ranks hold."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import shardwise as sw
from shardwise.autoshard.handle.save import save_module, whole_tensors
from shardwise.autoshard.worker.weight_reader import WeightReader
from shardwise.sharding.plan import read_plan
from support import custom, tokenizers, zoo
from support.models import PROMPT, assert_close, assert_matches, saved, tiny
from support.rounding import with_rounded_linears

pytestmark = pytest.mark.slow


def assert_ordinary(folder, source, whole):
    """The very tensors that transformers saves, and it loads them without a remark."""
    assert_close(load_file(folder / "model.safetensors"), load_file(source / "model.safetensors"), 0)
    loaded, remarks = type(whole).from_pretrained(folder, output_loading_info=True)
    assert not any(remarks.values())
    assert_close(loaded.state_dict(), whole.state_dict(), 0)
    return loaded


def test_renamed_tensors_and_the_processor_outlive_their_source(tmp_path):
    whole, inputs = zoo.build("llava", causal=False), zoo.inputs_for("text image placeholders")
    whole.generation_config.max_new_tokens = 7
    source, folder = saved(whole, tmp_path / "source"), tmp_path / "saved"
    tokenizers.byte_level().save_pretrained(source)
    (source / "preprocessor_config.json").write_text('{"size": 32}')
    with sw.load(source, tp=2, config_overrides={"attn_implementation": "eager"}) as model:
        source = source.rename(tmp_path / "moved")
        model.generation_config.min_new_tokens = 3
        model.save(folder)
        logits = model(**inputs).logits
    settings = assert_ordinary(folder, source, whole).generation_config
    assert (settings.min_new_tokens, settings.max_new_tokens) == (3, 7)
    assert {each.name for each in folder.iterdir()} == {each.name for each in source.iterdir()} | {"shardwise.json"}
    shutil.rmtree(source)
    with sw.load(folder, tp=2) as model:
        assert torch.equal(model(**inputs).logits, logits)


def test_stacked_experts_and_shared_heads(tmp_path):
    whole = tiny("mixtral", num_attention_heads=8, num_key_value_heads=1, tie_word_embeddings=True)
    with sw.parallelize(whole, shares=[1, 2]) as model:
        assert model.plan.sharded_fraction > 0.9
        model.save(tmp_path / "saved")
    assert_ordinary(tmp_path / "saved", saved(whole, tmp_path / "source"), whole)


def test_a_conversion_that_needs_whole_tensors(tmp_path):
    step = pytest.importorskip("transformers.models.step3p7.modeling_step3p7")  # stores q and k joined and permuted
    config = step.Step3p7VisionConfig(**zoo.shrunk_settings(step.Step3p7VisionConfig()))
    whole = zoo.rerandomised(step.Step3p7VisionModel(config))
    reader = WeightReader(whole, 0)
    save_module(
        tmp_path / "saved", whole, read_plan(sw.plan(whole, tp=1)), lambda asked: [reader.answer(asked)], lambda _: None
    )
    assert_ordinary(tmp_path / "saved", saved(whole, tmp_path / "source"), whole)


@torch.no_grad()
def test_a_plain_module_as_its_calls_have_left_it(tmp_path, caplog):
    whole, (_, ids) = zoo.rerandomised(custom.Remembering()), custom.build("decoder")
    with sw.parallelize(whole, tp=2, example_inputs=ids) as model:
        assert model.plan.sharded_fraction > 0.9
        model.save(tmp_path / "saved")
        assert_close(model(ids), whole(ids))
        model.save(tmp_path / "saved")
        with pytest.raises(ValueError, match="cannot be saved alone"):
            model.decoder.save(tmp_path / "part")
        with pytest.raises(ValueError, match="not overwritten"):
            model.save(tmp_path)
        assert_close(model(ids), expected := whole(ids))
    assert "Remembering.save is not run" in caplog.text
    fresh = custom.Remembering()
    fresh.load_state_dict(load_file(tmp_path / "saved" / "model.safetensors"))
    assert fresh.steps == 1
    assert_close(fresh(ids), expected)


def test_ranks_that_disagree_on_a_buffer():
    plan, ranks = read_plan(sw.plan(custom.Mlp(), tp=2)), [nn.BatchNorm1d(4), nn.BatchNorm1d(4)]
    ranks[1](torch.randn(3, 4))
    with pytest.raises(sw.ShardwiseError, match="running_mean does not make one whole"):
        whole_tensors(
            plan, lambda asked: [WeightReader(ranks[rank], rank).answer(asked) for rank in (0, 1)], widen=False
        )


def test_weights_that_the_model_rescaled_are_not_saved(tmp_path):
    whole = zoo.build("rwkv", rescale_every=1)
    with sw.LLM(saved(whole, tmp_path / "source"), tp=1) as llm:
        llm.save(tmp_path / "saved")
        logits = llm.logits(PROMPT)
        with pytest.raises(sw.ShardwiseError, match="before its first call"):
            llm.save(tmp_path / "saved")
        assert torch.equal(llm.logits(PROMPT), logits)
    assert_ordinary(tmp_path / "saved", tmp_path / "source", whole)


def test_an_int8_llm_reopens_at_another_rank_count(tmp_path):
    whole = zoo.build("olmo2", vocab_size=tokenizers.VOCABULARY)
    rounded, source = with_rounded_linears(whole), saved(whole, tmp_path / "source")
    tokenizers.byte_level().save_pretrained(source)
    with sw.LLM(source, tp=2, quantize="int8") as llm:
        shutil.rmtree(source)
        assert_matches(llm, rounded, new_tokens=3)
        llm.save(tmp_path / "saved")
        text = llm.generate("Hello", max_tokens=4)[0].text
    with sw.LLM(tmp_path / "saved", tp=1) as llm:
        assert_matches(llm, rounded, new_tokens=3)
        assert llm.generate("Hello", max_tokens=4)[0].text == text
        assert llm.ranks[0].weight_bytes < 2 * whole.num_parameters()


def test_folders_of_the_fast_decoder(tmp_path):
    whole = tiny("mixtral", tie_word_embeddings=True)
    for kind in ("int8", "int4"):
        with sw.LLM(saved(whole, tmp_path / "source"), tp=1, quantize=kind, backend="reference") as llm:
            llm.save(tmp_path / kind)
            logits = llm.logits(PROMPT)
        with sw.load(tmp_path / kind, tp=1, dtype="float32") as model:
            assert_close(model(torch.tensor([PROMPT])).logits[0], logits)
