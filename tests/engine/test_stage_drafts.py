"""Drafts with pipeline stages. A wrong draft would only be rejected, so these also check how many are accepted."""

import pytest

import shardwise as sw
from support import conformance, zoo
from support.conformance import LONG, check, similar
from support.cuda import on_ranks
from support.eagle import Eagle, Eagle3, fitted
from support.models import PROMPT, assert_folder_matches, greedy, saved, tiny
from support.mtp import add_mtp

pytestmark = pytest.mark.slow
TREE = {0: [1, 2], 1: [3, 4], 2: [5]}


@pytest.fixture(autouse=True)
def _cheap_drafts(monkeypatch):
    monkeypatch.setattr("shardwise.planning.layout._MOST_ASKED_DRAFT_COST", 0.01)  # or one early miss ends the drafting


@pytest.mark.sweep("llama-options0")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"tp": 2, "pp": 2}),
        ("llama", {"tp": 1, "pp": 2, "dp": 2, "draft_tokens": TREE}),
        ("llama", {"tp": 2, "pp": 2, "backend": "reference", "shares": [1, 3, 2, 1]}),
        ("llama", {"tp": 2, "pp": 2, "model_impl": "transformers"}),
        ("qwen3_5_text", {"tp": 1, "pp": 3}),
        ("olmo2", {"tp": 2, "pp": 2}),
    ],
)
def test_a_draft_model(family, options, tmp_path):
    model = zoo.build(family) if family == "olmo2" else tiny(family, tie_word_embeddings=False)
    options = {"draft": saved(similar(model), tmp_path / "draft"), "draft_tokens": 3} | options
    with sw.LLM(saved(model, tmp_path / "model"), kv_cache_tokens=128, max_context=96, **options) as llm:
        conformance.check_drafts(llm, model)
        conformance.check_preemption(llm, model)


def test_the_model_as_its_own_draft_is_always_right_and_on_the_first_stage(llama, llama_folder):
    with sw.LLM(llama_folder, tp=1, pp=2, draft=llama_folder, draft_tokens=4) as llm:
        outs = check(llm, llama, [LONG, PROMPT[:3], [7]], new_tokens=21, repetition_penalty=1.2)
        first, last = (rank.weight_bytes for rank in llm.ranks)
    assert all(out.accepted == out.drafted >= 12 for out in outs)
    assert first - last == pytest.approx(4 * llama.num_parameters(), rel=0.1)


HEADS = {
    "eagle": lambda model: Eagle(model, has_embedding=False),
    "eagle3": lambda model: Eagle3(model, taps=(0, 2, 4)),
    "eagle3_early": lambda model: Eagle3(model, taps=(0, 1, 2)),
}


@pytest.mark.sweep("eagle3-layout0")
@pytest.mark.parametrize("layout", [{"tp": 2, "pp": 2}, {"tp": 1, "pp": 4}, {"tp": 1, "pp": 2, "backend": "reference"}])
@pytest.mark.parametrize("kind", HEADS)
def test_a_head_drafts_as_without_stages(kind, layout, tmp_path):
    model = tiny(num_hidden_layers=4, tie_word_embeddings="backend" in layout)
    head, expected = HEADS[kind](model), greedy(model, PROMPT, 17)
    taps = {"eagle_aux_hidden_state_layer_ids": head.taps} if kind != "eagle" else {}
    draft, counts = fitted(head, PROMPT + expected, len(PROMPT) - 1, steps=30).save(tmp_path / "head", **taps), []
    for options in ({"tp": 1}, layout):
        with sw.LLM(saved(model, tmp_path / "model"), draft=draft, draft_tokens=3, **options) as llm:
            [out] = llm.generate(PROMPT, max_tokens=17, temperature=0, ignore_eos=True)
            check(llm, model, [LONG, PROMPT[3:], [5]])
            if options is layout and kind == "eagle":  # two stages then hold the output head
                llm.save(tmp_path / "saved")
        counts.append((out.accepted, out.drafted))
    assert out.token_ids == expected and counts[0] == counts[1] and out.accepted >= 4
    if kind == "eagle":
        assert_folder_matches(tmp_path / "saved", model, tp=1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v3"])
def test_an_mtp_layer_drafts_as_without_stages(family, tmp_path):
    (model, _), counts = add_mtp(family, tmp_path), []
    for pp in (1, 2):
        with sw.LLM(tmp_path, tp=2, pp=pp, draft="mtp", draft_tokens=3) as llm:
            [out] = check(llm, model, [LONG], new_tokens=30, temperature=4.0)
        counts.append((out.accepted, out.drafted))
    assert counts[0] == counts[1] and 0 < out.accepted < out.drafted


@pytest.mark.exhaustive
def test_a_head_on_the_cuda_backend(llama, llama_folder, tmp_path):
    """On few tokens, since the interpreter is slow."""
    pytest.importorskip("triton")
    expected = greedy(llama, PROMPT[:2], 4)
    head = fitted(Eagle3(llama, sorted({*expected}), taps=(0, 1, 2)), PROMPT[:2] + expected, 1, steps=20)
    draft = head.save(tmp_path, eagle_aux_hidden_state_layer_ids=head.taps)
    with sw.LLM(llama_folder, draft=draft, draft_tokens=2, pp=2, **on_ranks(2)) as llm:
        [out] = llm.generate(PROMPT[:2], max_tokens=4, temperature=0)
    assert (out.token_ids, out.drafted, out.accepted) == (expected, 2, 2)
