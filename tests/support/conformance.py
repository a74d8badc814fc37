"""What every optimized family must do in the engine, checked against transformers at each cached step."""

import copy

import torch

from support.models import PROMPT, as_table, assert_close, logits_of

# By their names in SIZES. Together they have every kind of layer and cache.
CHECKED = [
    "deepseek_v3",
    "glm4_moe_lite",
    "deepseek_v32",
    "glm_moe_dsa",
    "lfm2",
    "qwen2_moe",
    "glm4_moe",
    "minimax_m2",
    "gpt_oss",
    "llama4_text",
    "gemma3_text",
    "gemma4_text",
    "gemma4_unified_text",
    "ministral3",
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "qwen3_next",
    "nemotron_h",
    "granitemoehybrid",
]

LONG = [*PROMPT, *PROMPT[::-1], 8, 70, 31]  # it fills two blocks, and more than one step
STEP_TOKENS = 24
CACHE_TOKENS = 128  # too few for the sequences of `check_preemption` together


def check(llm, model, prompts, new_tokens=6, **options):
    """Sampled, since a random model's best tokens soon repeat."""
    vocabulary = model.config.get_text_config().vocab_size
    options = {"temperature": 1.0, "seed": 0, "ignore_eos": True, "logprobs": vocabulary} | options
    outs = llm.generate(prompts, max_tokens=new_tokens, **options)
    for out in outs:
        prompt = prompts[out.prompt_index]
        assert len(out.token_ids) == new_tokens
        expected = logits_of(model, prompt + out.token_ids)[len(prompt) - 1 : -1]
        assert_close(as_table(out.logprobs), expected.log_softmax(-1))
    return outs


def check_alone(llm, model):
    check(llm, model, [LONG], new_tokens=10)
    assert_close(llm.logits(PROMPT), logits_of(model, PROMPT))


def check_mixed_batch(llm, model):
    """Short prompts decode while a long one is still being read."""
    check(llm, model, [[9], PROMPT[4:7], LONG[1:], PROMPT[2:19]])


def check_shared_prefix(llm, model):
    """Other endings, several samples of one prompt, and a chat's next turn."""
    start = LONG[2:38]
    for ending in ([1, 2, 3], [4], [1, 2, 5, 6]):
        [out] = check(llm, model, [start + ending], new_tokens=3)
    check(llm, model, [start + ending + out.token_ids + [17, 18]], new_tokens=3, n=2)


def check_preemption(llm, model):
    check(llm, model, [PROMPT[first : first + 12] for first in range(4)], new_tokens=26)


def check_beams(llm, model):
    [out] = llm.generate(PROMPT, num_beams=3, max_tokens=5, ignore_eos=True)
    beams = [(0.0, [])]
    for _ in range(5):
        tops = [logits_of(model, PROMPT + tokens)[-1].log_softmax(-1).topk(3) for _, tokens in beams]
        longer = [
            (score + value.item(), [*tokens, token.item()])
            for (score, tokens), top in zip(beams, tops, strict=True)
            for value, token in zip(*top, strict=True)
        ]
        beams = sorted(longer, reverse=True)[:3]
    assert out.token_ids == beams[0][1]


def check_drafts(llm, model):
    outs = check(llm, model, [LONG, PROMPT[3:9], [5]], new_tokens=20)
    assert 0 < sum(out.accepted for out in outs) < sum(out.drafted for out in outs)


@torch.no_grad()
def similar(model):
    """A draft model that is often right, and often wrong."""
    draft, generator = copy.deepcopy(model), torch.Generator().manual_seed(1)
    draft.get_output_embeddings().weight.add_(
        0.04 * torch.randn(draft.get_output_embeddings().weight.shape, generator=generator)
    )
    return draft
