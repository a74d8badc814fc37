"""Multi-token prediction layers, against a transformers model that consists of that layer."""

import pytest
import torch

import shardwise as sw
from support.conformance import LONG, check
from support.draft_heads import run_head
from support.models import PROMPT, assert_close, saved, tiny
from support.mtp import LAYOUTS, add_mtp

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", LAYOUTS)
def test_features_and_logits(family, tmp_path):
    model, predict = add_mtp(family, tmp_path)
    _, logits, features, predicted = run_head(tmp_path, "mtp", 2, "reference")
    expected = model.base_model(torch.tensor([PROMPT]), use_cache=False)[0][0]
    expected_next = predict(expected[:-1], PROMPT[1:])
    assert_close(features[1], expected)
    assert_close(predicted[1], expected_next)
    assert_close(torch.cat(logits, 1), model.lm_head(expected_next)[-6:])


@pytest.mark.parametrize("family", LAYOUTS)
@pytest.mark.sweep("qwen3_5_text")
def test_the_answers_stay_the_same(family, tmp_path, monkeypatch):
    monkeypatch.setattr("shardwise.planning.layout._MOST_ASKED_DRAFT_COST", 0.01)  # or one early miss ends the drafting
    model, _ = add_mtp(family, tmp_path)
    with sw.LLM(tmp_path, tp=2, draft="mtp", draft_tokens=3) as llm:
        # The model and the draft share their noise, so at this temperature even a random layer is often right.
        outs = check(llm, model, [LONG, PROMPT[:4]], new_tokens=30, temperature=4.0)
    assert 0 < sum(out.accepted for out in outs) < sum(out.drafted for out in outs)


def test_without_the_draft_its_tensors_cause_no_warning(tmp_path, caplog):
    model, _ = add_mtp("glm4_moe", tmp_path)
    with sw.LLM(tmp_path, tp=1) as llm:
        check(llm, model, [PROMPT])
    assert not caplog.records


@pytest.mark.parametrize(("family", "message"), [("llama", "llama models have no"), ("glm4_moe", "checkpoint has no")])
def test_a_model_without_one(family, message, tmp_path):
    with pytest.raises(ValueError, match=f"{message} multi-token prediction layer"):
        sw.LLM(saved(tiny(family), tmp_path), tp=1, draft="mtp")
