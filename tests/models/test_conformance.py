"""The engine's features, on each kind of layer."""

import pytest
from transformers import AutoModelForCausalLM

import shardwise as sw
from support import conformance
from support.conformance import CHECKED, LONG, check
from support.models import PROMPT, assert_close, logits_of, saved, tiny

pytestmark = pytest.mark.slow
TREE = {0: [1, 2], 1: [3, 4], 2: [5], 3: [6]}


@pytest.fixture(autouse=True)
def _short_steps(monkeypatch):
    monkeypatch.setattr("shardwise.backends.platform.STEP_TOKENS", conformance.STEP_TOKENS)


@pytest.fixture(scope="module", params=CHECKED)
def model(request):
    return tiny(request.param)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return saved(model, tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("layout", ["1-cpu", "2-cpu", "3-cpu", "2-reference"])
@pytest.mark.sweep("3-cpu")
def test_batches_prefixes_preemption_and_beams(model, folder, layout):
    tp, backend = layout.split("-")
    with sw.LLM(folder, tp=int(tp), backend=backend, kv_cache_tokens=conformance.CACHE_TOKENS, max_context=64) as llm:
        conformance.check_alone(llm, model)
        conformance.check_mixed_batch(llm, model)
        conformance.check_shared_prefix(llm, model)
        conformance.check_preemption(llm, model)
        conformance.check_beams(llm, model)


@pytest.mark.parametrize("layout", ["1-chain", "2-tree", "3-chain"])
@pytest.mark.sweep("2-tree")
def test_drafts(model, folder, layout, tmp_path, monkeypatch):
    monkeypatch.setattr("shardwise.planning.layout._MOST_ASKED_DRAFT_COST", 0.01)  # or one early miss ends the drafting
    tp, shape = layout.split("-")
    draft = saved(conformance.similar(model), tmp_path)
    with sw.LLM(folder, tp=int(tp), draft=draft, draft_tokens=TREE if shape == "tree" else 3) as llm:
        conformance.check_drafts(llm, model)


@pytest.mark.exhaustive
def test_stages_cache_files_and_saving(model, folder, tmp_path):
    with sw.LLM(folder, tp=1, pp=2) as llm:
        conformance.check_mixed_batch(llm, model)
        cache = llm.export_cache(LONG)
    with sw.LLM(folder, tp=2) as llm:
        assert llm.import_cache(cache) == LONG
        check(llm, model, [LONG, [*LONG, 3, 4]])
        llm.save(tmp_path / "saved")
    reopened = AutoModelForCausalLM.from_pretrained(
        tmp_path / "saved", attn_implementation="eager", experts_implementation="eager"
    )
    assert_close(logits_of(reopened, PROMPT), logits_of(model, PROMPT), 1e-6)


@pytest.mark.exhaustive
def test_int8_is_close_and_reopens_at_another_rank_count(model, folder, tmp_path):
    with sw.LLM(folder, tp=2, quantize="int8") as llm:
        rounded, exact = llm.logits(PROMPT), logits_of(model, PROMPT)
        llm.save(tmp_path / "saved")
    with sw.LLM(tmp_path / "saved", tp=1) as llm:
        reopened = llm.logits(PROMPT)
    for logits in (rounded, reopened):  # the median, since rounding may change a token's experts
        assert 0 < ((logits - exact).norm(dim=-1) / exact.norm(dim=-1)).median() < 0.06
