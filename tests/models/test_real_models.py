"""Published checkpoints, which these tests download."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwise as sw
from support.models import SMOLLM, logits_of

pytestmark = pytest.mark.slow

TEXT = "The capital of France is Paris, and the river that runs through it is called the"


@pytest.fixture(scope="module", params=[SMOLLM, "distilbert/distilgpt2", "EleutherAI/pythia-160m"])
def expected(request):
    name = request.param
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    prompt = tokenizer.encode(TEXT)
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=16, do_sample=False)[0].tolist()
    theirs, exact = logits_of(model, ids), logits_of(model.double(), ids)
    text = tokenizer.decode(ids[len(prompt) :], skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return name, ids, text, exact, (theirs - exact).abs().max()


@pytest.mark.parametrize(("tp", "backend"), [(1, "cpu"), (2, "cpu"), (3, "cpu"), (2, "reference")])
@pytest.mark.sweep("Instruct-2-cpu")
@pytest.mark.long
def test_as_close_to_float64_as_transformers_and_the_same_text(expected, tp, backend):
    name, ids, text, exact, their_distance = expected
    with sw.LLM(name, tp=tp, backend=backend, dtype="float32") as llm:
        assert (llm.logits(ids) - exact).abs().max() <= 3 * their_distance
        [out] = llm.generate(TEXT, max_tokens=16, temperature=0)
    assert out.prompt_token_ids + out.token_ids == ids
    assert out.text == text
