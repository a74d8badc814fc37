import pytest
import torch

import shardwise as sw
from support.models import PROMPT, assert_close, saved, tiny

VECTORS = torch.randn(2, 21, 64, generator=torch.Generator().manual_seed(0)) * 0.1


def test_equals_inputs_embeds(llm, llama):
    wanted = llama.generate(inputs_embeds=VECTORS, max_new_tokens=12).tolist()
    for prompts in (VECTORS, list(VECTORS.numpy()), VECTORS.split(1), [{"prompt_embeds": each} for each in VECTORS]):
        assert [out.token_ids for out in llm.generate(prompts, max_tokens=12)] == wanted
    embedded, plain = llm.generate([VECTORS[0], PROMPT], max_tokens=12)
    assert (embedded.token_ids, embedded.prompt_token_ids, plain.prompt_token_ids) == (wanted[0], [], PROMPT)
    assert_close(llm.logits(VECTORS[1:]), llama(inputs_embeds=VECTORS).logits[1].detach())


def test_text_is_that_of_the_new_tokens(text_llm):
    pieces = list(text_llm.stream(VECTORS[0], max_tokens=8))
    ids = [token for piece in pieces for token in piece.token_ids]
    assert "".join(piece.text for piece in pieces) == text_llm.tokenizer.decode(ids, skip_special_tokens=True)


def test_vectors_are_sent_again_when_the_cache_has_lost_them(tmp_path):
    model, options = tiny("gemma2"), {"num_beams": 3, "repetition_penalty": 1.2}
    with pytest.warns(UserWarning, match="repetition_penalty"):
        wanted = model.generate(inputs_embeds=VECTORS, max_new_tokens=6, **options)
    with sw.LLM(saved(model, tmp_path), tp=2, kv_cache_tokens=32) as llm:  # room for one of the two prompts
        assert [out.token_ids for out in llm.generate(VECTORS, max_tokens=6, **options)] == wanted.tolist()
        ours, ids = llm.as_transformers(), torch.tensor([PROMPT])
        wanted = model.generate(inputs_embeds=VECTORS, max_new_tokens=6)
        assert torch.equal(ours.generate(inputs_embeds=VECTORS, max_new_tokens=6), wanted)
        assert_close(ours.get_input_embeddings()(ids), model.get_input_embeddings()(ids).detach())  # Gemma scales them


def test_gemmas_scale_is_rounded_as_in_transformers(tmp_path):
    model, ids = tiny("gemma2", hidden_size=72).bfloat16(), torch.tensor(PROMPT)
    with sw.LLM(saved(model, tmp_path), tp=1) as llm:
        assert torch.equal(llm.as_transformers().get_input_embeddings()(ids), model.get_input_embeddings()(ids))


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (torch.zeros(3, 63), {}, r"\[tokens, 64\], not torch.float32 \[3, 63\]"),
        ([VECTORS], {}, r"not torch.float32 \[2, 21, 64\]"),
        ({"prompt_embeds": torch.zeros(3, 64).long()}, {}, "float tensor"),
        ({"prompt_embeds": VECTORS[0], "prompt": "a"}, {}, "'prompt' beside"),
        (torch.zeros(0, 64), {}, "is empty"),
        (torch.zeros(1024, 64), {}, "1024 tokens"),
        (torch.full((2, 64), 1e300, dtype=torch.float64), {}, "infinity in its embedding at position 0"),
        (VECTORS[0], {"prompt_logprobs": 0}, "prompt_logprobs"),
    ],
)
def test_refusals(llm, prompt, options, message):
    with pytest.raises(ValueError, match=message):
        llm.generate(prompt, **options)
