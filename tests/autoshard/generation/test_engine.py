"""LLM on a model's own code, and capture on both kinds of model."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import shardwise as sw
from shardwise.frontend.llm import engine_of
from support import conformance, mixing, zoo
from support.conformance import LONG, check
from support.cuda import on_ranks
from support.forking.client import fresh_processes
from support.models import PROMPT, assert_close, assert_matches, edit_json, greedy, logits_of, saved, tiny, tiny_config

pytestmark = pytest.mark.slow
TREE = {0: [1, 2], 1: [3, 4], 2: [5], 3: [6]}
SETTINGS = {"gpt_oss": {"sliding_window": 7}, "gemma2": {"sliding_window": 7, "attn_logit_softcapping": 2.0}}


@pytest.fixture
def _short_steps(monkeypatch):
    monkeypatch.setattr("shardwise.backends.platform.STEP_TOKENS", conformance.STEP_TOKENS)


def opened(model, folder, layout, **options):
    tp, backend = layout.split("-")
    ranks = on_ranks(int(tp)) if backend == "cuda" else {"tp": int(tp), "backend": backend}
    return sw.LLM(saved(model, folder / "model"), model_impl="transformers", **ranks | options)


def built(model_type):
    return zoo.build(model_type, **SETTINGS.get(model_type, {}))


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


@pytest.mark.usefixtures("_short_steps")
@pytest.mark.parametrize("layout", ["1-cpu", "2-cpu", "4-cpu", "2-reference", "2-cuda"])
@pytest.mark.parametrize("model_type", ["gpt_oss", "olmo_hybrid", "gemma2", "deepseek_v3", "falcon_h1", "dory", "gpt2"])
@pytest.mark.sweep("gpt_oss-2-cpu|olmo_hybrid-2-cpu")
def test_packed_batches_prefixes_preemption_and_beams(model_type, layout, tmp_path):
    model = built(model_type)
    with opened(model, tmp_path, layout, kv_cache_tokens=conformance.CACHE_TOKENS, max_context=64) as llm:
        assert "packed batches" in llm.route
        conformance.check_mixed_batch(llm, model)
        if "cuda" not in layout:  # the interpreter is slow
            conformance.check_alone(llm, model)
            conformance.check_shared_prefix(llm, model)
            conformance.check_preemption(llm, model)
            conformance.check_beams(llm, model)


@pytest.mark.parametrize("model_type", ["mpt", "mamba", "bart", "doge", "rwkv", "openai-gpt", "llama4_text", "roberta"])
@pytest.mark.sweep("mpt")
def test_its_own_cache_and_one_notice(model_type, tmp_path, caplog):
    model = built(model_type)
    with opened(model, tmp_path, "2-cpu", kv_cache_tokens=conformance.CACHE_TOKENS, max_context=64) as llm:
        conformance.check_mixed_batch(llm, model)
        conformance.check_preemption(llm, model)
        with pytest.raises(ValueError, match=r"num_beams cannot be used here: .* paged KV cache, .* because"):
            llm.generate(PROMPT, num_beams=2)
    assert caplog.text.count("runs on transformers' code") == 1
    with pytest.raises(ValueError, match=r"draft cannot be used here: .* because"):
        opened(model, tmp_path, "2-cpu", draft="ngram")


@pytest.mark.usefixtures("_short_steps")
@pytest.mark.parametrize("case", ["olmo2-tree", "olmo_hybrid-tree", "olmo2-chain", "llama-chain"])
@pytest.mark.sweep("olmo2-tree")
def test_drafts(case, tmp_path, monkeypatch):
    """Llama's draft runs on the decoder, and the others on their own code."""
    monkeypatch.setattr("shardwise.planning.layout._MOST_ASKED_DRAFT_COST", 0.01)  # or one early miss ends the drafting
    monkeypatch.setattr("shardwise.autoshard.generation.layout._MIXER_TOKEN_COST", 0)
    model_type, shape = case.split("-")
    model = built(model_type)
    draft = saved(conformance.similar(model), tmp_path / "draft")
    with opened(model, tmp_path, "2-cpu", draft=draft, draft_tokens=TREE if shape == "tree" else 3) as llm:
        conformance.check_drafts(llm, model)


@pytest.mark.usefixtures("_short_steps")
@pytest.mark.parametrize("case", ["cohere2:1-cpu", "olmo_hybrid:2-cpu", "gpt2:2-reference", "olmo2:1-cuda"])
@pytest.mark.sweep("cohere2")
def test_stages_and_saving(case, tmp_path):
    model_type, layout = case.split(":")
    model, devices = built(model_type), {"devices": on_ranks(2)["devices"]} if "cuda" in layout else {}
    with opened(model, tmp_path, layout, pp=2, **devices) as llm:
        assert max(rank.weight_bytes for rank in llm.ranks) < 0.75 * 4 * model.num_parameters()
        conformance.check_mixed_batch(llm, model)
        states = model(torch.tensor([PROMPT]), output_hidden_states=True).hidden_states
        assert_close(next(iter(sw.debug.capture(llm, PROMPT).values())), states[1][0])
        llm.save(tmp_path / "saved")
    assert_close(
        logits_of(AutoModelForCausalLM.from_pretrained(tmp_path / "saved"), PROMPT), logits_of(model, PROMPT), 1e-6
    )


@pytest.mark.parametrize("kind", ["far shift", "shift", "none", "reads values"])
@pytest.mark.sweep("far shift")
def test_code_that_comes_with_the_model(kind, tmp_path):
    config = mixing.MixingConfig(**tiny_config("llama").to_diff_dict(), mixing=kind)
    model = zoo.rerandomised(mixing.MixingForCausalLM(config))
    shutil.copy(mixing.__file__, saved(model, tmp_path))
    classes = {"AutoConfig": "mixing.MixingConfig", "AutoModelForCausalLM": "mixing.MixingForCausalLM"}
    edit_json(tmp_path / "config.json", auto_map=classes, model_type="mixing")
    with sw.LLM(tmp_path, tp=2, trust_remote_code=True) as llm:
        assert ("paged attention" in llm.route) == ("shift" not in kind)
        check(llm, model, [LONG * 3, PROMPT], new_tokens=3)


@pytest.mark.parametrize("model_type", ["t5", "bart", "m2m_100"])
@pytest.mark.sweep("bart")
def test_an_encoder_decoder(model_type, tmp_path):
    model, prompts = zoo.build(model_type, causal=False), [PROMPT, PROMPT[3:8], LONG]
    model.generation_config.update(
        forced_bos_token_id=7, forced_eos_token_id=None, no_repeat_ngram_size=1, min_length=9
    )
    with sw.LLM(saved(model, tmp_path), tp=2, kv_cache_tokens=96, max_context=80) as llm:
        outputs = llm.generate(prompts, max_tokens=20, repetition_penalty=1.3)
        with pytest.raises(ValueError, match="not for an encoder-decoder"):
            llm.logits(PROMPT)
    for prompt, output in zip(prompts, outputs, strict=True):
        ids = torch.tensor([prompt])
        expected = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=20, repetition_penalty=1.3)
        assert output.token_ids == expected[0, 1:].tolist()


@pytest.mark.exhaustive
def test_large_states_limit_how_many_sequences_run(tmp_path, monkeypatch):
    monkeypatch.setattr("shardwise.autoshard.generation.layout._STATE_SHARE", 1e-9)
    with opened(model := built("mamba"), tmp_path, "1-cpu") as llm:
        with llm.stream(PROMPT, max_tokens=1500, ignore_eos=True) as unread:  # which has to make way
            next(unread)
            conformance.check_mixed_batch(llm, model)
            assert engine_of(llm).client.latest_load.running <= 1
        assert engine_of(llm).job.capacity.most_running == 1


@pytest.mark.exhaustive
def test_a_text_past_the_model_s_positions_ends_only_its_request(tmp_path, monkeypatch):
    monkeypatch.setattr("shardwise.autoshard.generation.model._CONTEXT_NAMES", ())
    with opened(model := zoo.build("bart", max_position_embeddings=200), tmp_path, "1-cpu") as llm:
        with pytest.raises(ValueError, match="cannot run on a text of 300 tokens"):
            llm.generate([5] * 300)
        assert_matches(llm, model)


@pytest.mark.exhaustive
def test_16_bits_and_an_8_bit_cache(tmp_path):
    model = tiny().bfloat16()
    with (
        opened(model, tmp_path, "2-cpu", kv_dtype="int8") as own,
        sw.LLM(tmp_path / "model", tp=2, kv_dtype="int8") as fast,
    ):
        assert_close(own.logits(PROMPT), fast.logits(PROMPT), 0.02)
        assert [each.cache_bytes for each in own.ranks] == [each.cache_bytes for each in fast.ranks]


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
    ("model_type", "message"), [("vit", "not generate text"), ("whisper", "not generate text"), ("bert", "not causal")]
)
def test_what_does_not_continue_text(model_type, message, tmp_path):
    with pytest.raises(sw.ShardwiseError, match=rf"{message}.* Use shardwise\.load"):
        sw.LLM(saved(zoo.build(model_type, causal=False), tmp_path), tp=2, task="generate")
