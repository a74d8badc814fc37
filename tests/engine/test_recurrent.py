"""The engine's features on a model with recurrent layers, beyond those that every family is checked for."""

import pytest
import torch
from safetensors.numpy import load

import shardwise as sw
from shardwise.config import Options
from shardwise.errors import InvalidArgument
from shardwise.models.families.registry import FAMILIES, describe
from shardwise.planning.layout import Layout, ModelWeights
from shardwise.planning.memory import NotEnoughMemory
from support import conformance
from support.adapters import trained
from support.cache_files import with_tokens
from support.conformance import LONG, check
from support.cuda import on_ranks
from support.eagle import Eagle, fitted
from support.models import PROMPT, as_table, assert_close, greedy, logits_of, saved, tiny

TREE = {0: [1, 2], 1: [3], 2: [4], 3: [5]}


@pytest.fixture(scope="module")
def model():
    """Its convolutions reach far and weigh much, so that a wrong state shows."""
    model = tiny("lfm2", conv_L_cache=9, conv_bias=True)
    for name, parameter in model.named_parameters():
        parameter.data *= 4 if name.endswith("conv.conv.weight") else 1
    return model


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return saved(model, tmp_path_factory.mktemp("hybrid"))


def test_two_slots_serve_any_batch_and_a_rank_may_hold_no_state(model, folder):
    with sw.LLM(folder, shares=[1e-4, 1], state_slots=2) as llm:
        conformance.check_mixed_batch(llm, model)
        conformance.check_shared_prefix(llm, model)
        conformance.check_beams(llm, model)
        [out] = llm.generate(LONG, max_tokens=1, prompt_logprobs=0)
        expected = logits_of(model, LONG).log_softmax(-1)[range(len(LONG) - 1), LONG[1:]]
        scores = [entry[token] for entry, token in zip(out.prompt_logprobs[1 - len(LONG) :], LONG[1:], strict=True)]
        assert_close(torch.tensor(scores), expected)
        ids = llm.as_transformers().generate(torch.tensor([PROMPT]), max_new_tokens=6, do_sample=False)
        assert ids[0, len(PROMPT) :].tolist() == greedy(model, PROMPT, 6)


@pytest.mark.parametrize("draft_tokens", [3, TREE], ids=["chain", "tree"])
def test_a_draft_that_is_the_model_itself_is_always_right(model, folder, draft_tokens, monkeypatch):
    """So the draft's own states follow the text, also through a prompt of several steps."""
    monkeypatch.setattr("shardwise.backends.platform.STEP_TOKENS", 24)
    with sw.LLM(folder, tp=1, draft=folder, draft_tokens=draft_tokens) as llm:
        outs = check(llm, model, [LONG, PROMPT[:3]], new_tokens=30, temperature=0)
    assert all(out.accepted >= 18 for out in outs)
    assert isinstance(draft_tokens, dict) or all(out.accepted == out.drafted for out in outs)


@pytest.mark.exhaustive
@pytest.mark.parametrize("hybrid", ["model", "draft"])
def test_only_the_model_or_only_its_draft_has_a_state(model, folder, hybrid, tmp_path):
    plain = tiny()
    own, first, second = (model, folder, tmp_path) if hybrid == "model" else (plain, tmp_path, folder)
    saved(plain, tmp_path)
    with sw.LLM(first, tp=2, draft=second, draft_tokens=2, state_slots=7) as llm:
        assert sum(out.drafted for out in check(llm, own, [LONG, PROMPT[:3], [5], [6, 7]], new_tokens=20))


def test_stages_without_attention_take_ngram_drafts_and_a_cache_file_moves_the_state(model, folder):
    with sw.LLM(folder, tp=1, pp=3, draft="ngram") as llm:
        [out] = check(llm, model, [[7, 8] * 9], new_tokens=40, logit_bias={7: 20, 8: 18})
        assert 0 < out.accepted < out.drafted
        cache = llm.export_cache(LONG)
        with pytest.raises(InvalidArgument, match="at least two"):
            llm.export_cache([5])
    tensors = load(cache)
    assert (tensors["convolution_state.2"].shape, len(tensors["keys.1"])) == ((8, 64), len(LONG) - 8)
    with sw.LLM(folder, tp=2) as llm:
        assert llm.import_cache(cache) == LONG
        check(llm, model, [LONG, [*LONG, 3]])
        disguise = llm.import_cache(with_tokens(cache, [4] * (len(LONG) - 8) + LONG[-8:]))
        [out] = llm.generate([*disguise[:-5], 9], max_tokens=1, logprobs=101)  # as a template rewrites a chat's end
        assert llm.import_cache(llm.export_cache([5, 6, 7])) == [5, 6, 7]
        check(llm, model, [[5, 6, 7]])
    assert_close(as_table(out.logprobs), logits_of(model, [*LONG[:-5], 9])[-1:].log_softmax(-1))


@pytest.mark.exhaustive
def test_replicas_and_a_model_with_no_attention(tmp_path):
    model = tiny("lfm2", layer_types=["conv"] * 3)
    with sw.LLM(saved(model, tmp_path), tp=1, dp=2) as llm:
        llm.import_cache(llm.export_cache(LONG))
        check(llm, model, [LONG, [*LONG, 1], PROMPT])
        conformance.check_beams(llm, model)


@pytest.mark.exhaustive
def test_an_eagle_head_drafts_trees_also_after_a_snapshot(model, folder, tmp_path):
    continuation = greedy(model, PROMPT, 24)
    head = fitted(Eagle(model), PROMPT + continuation, len(PROMPT) - 1, depth=2).save(tmp_path)
    with sw.LLM(folder, tp=2, draft=head, draft_tokens=TREE) as llm:
        [out] = check(llm, model, [PROMPT], new_tokens=24, temperature=0)
        assert out.accepted > 6
        check(llm, model, [PROMPT + continuation[:5], [5]], new_tokens=12)


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize("drafts", [False, True])
def test_cuda_pads_steps_and_queues_them_ahead(model, folder, drafts):
    prompts, options = [PROMPT[:18], [3], [7, 8]], {"draft": folder, "draft_tokens": TREE} if drafts else {}
    with sw.LLM(folder, **on_ranks(1), **options) as llm:
        outs = llm.generate(prompts, max_tokens=5, temperature=0, stop_token_ids=greedy(model, PROMPT[:18], 3)[2:])
        assert [out.token_ids for out in outs] == [
            greedy(model, prompt, len(out.token_ids)) for prompt, out in zip(prompts, outs, strict=True)
        ]
        assert any(out.accepted for out in outs) == drafts
        check(llm, model, [[*prompts[0], *outs[0].token_ids, 9]], new_tokens=1)


@pytest.mark.exhaustive
def test_an_adapter_is_merged(model, folder, tmp_path):
    adapted = trained(model, tmp_path, target_modules=["in_proj", "out_proj", "w1"])
    with sw.LLM(folder, tp=2, adapter=tmp_path) as llm:
        check(llm, adapted, [PROMPT])


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["lfm2", "lfm2_moe"])
def test_a_folder_that_transformers_code_saved_in_int8_opens(family, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delitem(FAMILIES, family)
        with sw.LLM(saved(tiny(family), tmp_path / "model"), tp=1, quantize="int8") as llm:
            expected = llm.logits(PROMPT)
            llm.save(tmp_path / "saved")
    with sw.LLM(tmp_path / "saved", tp=2) as llm:
        assert_close(llm.logits(PROMPT), expected, 1e-3)


def test_the_budget_counts_the_slots():
    spec = describe(tiny("lfm2", conv_L_cache=2001).config)

    def sizes(spare, **options):
        layout = Layout(ModelWeights(spec, "float32", None), ["cpu"], Options(memory_fraction=1, **options))
        [own] = layout.footprints
        assert own.state_per_slot == 2 * 2000 * 64 * 4
        size = layout.fit_cache(dict.fromkeys(["cpu"], (own.weights + own.working + spare, "it")))
        assert size.tokens * own.cache_per_token + size.capacity.state_slots * own.state_per_slot <= spare
        return size.context, size.capacity.state_slots

    assert sizes(10**10) == (1024, 1024)
    assert sizes(10**10, state_slots=7) == (1024, 7)
    assert sizes(12_000_000) == (1024, 6)
    with pytest.raises(NotEnoughMemory, match="the 20 state_slots"):
        sizes(12_000_000, state_slots=20)
    with pytest.raises(InvalidArgument, match="state_slots cannot be used here: that needs recurrent layers"):
        Layout(ModelWeights(describe(tiny().config), "float32", None), ["cpu"], Options(state_slots=9))
