"""LLM on families with no fast description, and capture on both kinds."""

import pytest
import torch

import shardwise as sw
from support import zoo
from support.forking.client import fresh_processes
from support.models import PROMPT, assert_close, assert_matches, greedy, saved

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def olmo():
    return zoo.build("olmo2", eos_token_id=[2], max_position_embeddings=1024)


@pytest.fixture(scope="module")
def olmo_llm(olmo, tmp_path_factory):
    with fresh_processes():
        running = sw.LLM(saved(olmo, tmp_path_factory.mktemp("olmo")), tp=2)
    with running:
        yield running


def test_it_matches(olmo_llm, olmo):
    assert_matches(olmo_llm, olmo)
    assert_matches(olmo_llm, olmo, PROMPT * 30, new_tokens=2)  # several chunks
    assert max(rank.weight_bytes for rank in olmo_llm.ranks) < 0.6 * 4 * olmo.num_parameters()


def test_batches_streams_and_seeds(olmo_llm, olmo):
    prompts = [PROMPT[:length] for length in (1, 20, 7)]
    outputs = olmo_llm.generate(prompts, max_tokens=6, ignore_eos=True)
    assert [each.token_ids for each in outputs] == [greedy(olmo, prompt, 6) for prompt in prompts]
    options = {"max_tokens": 9, "temperature": 1, "top_p": 0.9, "seed": 4}
    first, second = olmo_llm.generate(PROMPT, n=2, **options)
    assert [token for piece in olmo_llm.stream(PROMPT, **options) for token in piece.token_ids] == first.token_ids
    assert first.token_ids != second.token_ids


@pytest.mark.parametrize("model_type", ["olmo_hybrid", "mamba"])
def test_a_recurrent_state_and_one_notice(model_type, tmp_path, caplog):
    model = zoo.build(model_type)
    with sw.LLM(saved(model, tmp_path), tp=2) as llm:
        assert_matches(llm, model)
        assert_matches(llm, model, PROMPT * 30, new_tokens=2)
    assert caplog.text.count("runs on transformers' code") == 1


@pytest.mark.parametrize("names", [("llm", "llama"), ("olmo_llm", "olmo")])
def test_capture(names, request):
    llm, model = map(request.getfixturevalue, names)
    expected = model(torch.tensor([PROMPT]), output_hidden_states=True)
    captured = sw.debug.capture(llm, PROMPT)
    assert list(captured)[-3:] == ["model.layers.0", "model.layers.1", "logits"]
    assert_close(captured["model.layers.0"], expected.hidden_states[1][0])
    assert_close(captured["logits"], expected.logits[0])
    assert list(sw.debug.capture(llm, PROMPT, names="model.layers.*")) == ["model.layers.0", "model.layers.1"]


@pytest.mark.parametrize(
    ("model_type", "message"),
    [("vit", "no causal"), ("t5", "no causal"), ("bart", "no causal"), ("bert", "not causal")],
)
def test_what_does_not_continue_text(model_type, message, tmp_path):
    with pytest.raises(sw.ShardwiseError, match=rf"{message}.* Use shardwise\.load"):
        sw.LLM(saved(zoo.build(model_type, causal=False), tmp_path), tp=2)
