"""Granite's multipliers, wherever a feature could lose one or apply it twice."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import shardwise as sw
from shardwise import debug
from support.adapters import trained
from support.cuda import on_ranks
from support.eagle import Eagle
from support.models import PROMPT, assert_close, assert_folder_matches, assert_matches, greedy, logits_of, saved, tiny
from support.xla import on_xla

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model():
    return tiny("granite").requires_grad_(False)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return saved(model, tmp_path_factory.mktemp("granite"))


@pytest.fixture(scope="module")
def staged(folder):
    with sw.LLM(folder, tp=1, pp=2) as running:
        yield running


def test_stages_and_hidden_states(staged, model):
    assert_matches(staged, model)
    ours, theirs = debug.capture(staged, PROMPT), model(torch.tensor([PROMPT]), output_hidden_states=True).hidden_states
    for name, expected in zip(["embeddings", "model.layers.0"], theirs, strict=False):
        assert_close(ours[name].reshape(expected.shape), expected)


@pytest.mark.parametrize("backend", ["cpu", "reference", pytest.param("cuda", marks=pytest.mark.gpu), "xla"])
def test_float16_and_quantized_weights_leave_the_multipliers_in_float32(model, folder, backend):
    options = {"cuda": on_ranks(1), "xla": on_xla(1)}.get(backend, {"tp": 1, "backend": backend})
    with sw.LLM(folder, dtype="float16", quantize="int8", **options) as llm:
        ours, expected = llm.logits(PROMPT[:5]), logits_of(model, PROMPT[:5])
    assert (ours - expected).norm() < 0.05 * expected.norm()


def test_prompt_embeddings_are_multiplied_and_the_table_is_not(staged, model):
    ids = torch.tensor([PROMPT])
    vectors = staged.as_transformers().get_input_embeddings()(ids)
    assert torch.equal(vectors, model.get_input_embeddings()(ids))
    assert_close(staged.logits(vectors), model(inputs_embeds=vectors).logits[0])


def test_saved_weights_are_the_checkpoints(staged, model, tmp_path):
    staged.save(tmp_path / "saved")
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "saved").state_dict(), model.state_dict(), 0)


@pytest.mark.parametrize("multiplier", ["embedding_multiplier", "residual_multiplier"])
def test_a_cache_of_another_multiplier_is_refused(staged, folder, multiplier):
    with sw.LLM(folder, tp=1, config_overrides={multiplier: 1.0}) as other, pytest.raises(ValueError, match="residual"):
        other.import_cache(staged.export_cache(PROMPT))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
def test_biases_from_an_adapter_are_scaled_too(model, folder, tmp_path):
    settings = {"target_modules": ["o_proj", "down_proj", "lm_head"], "lora_bias": True}
    expected = trained(model, tmp_path, saving={"save_embedding_layers": False}, **settings)
    assert_folder_matches(folder, expected, adapter=tmp_path)


def test_an_eagle_head_changes_no_output(model, folder, tmp_path):
    with sw.LLM(folder, tp=2, draft=Eagle(model, has_embedding=False).save(tmp_path), draft_tokens=2) as llm:
        assert llm.generate(PROMPT, max_tokens=8, temperature=0)[0].token_ids == greedy(model, PROMPT, 8)
