"""Fields that clients send for vLLM, llama.cpp, Ollama or OpenRouter, and that need no option of ours."""

from typing import Any

ALIASES = {
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "n_predict": "max_tokens",
    "num_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
    "think": "enable_thinking",
    "thinking_budget_tokens": "thinking_token_budget",
}

# No value of these changes the answer.
IGNORED = frozenset(
    [
        *("cache_prompt", "guided_decoding_backend", "id_slot", "keep_alive", "priority", "request_id"),
        *("num_batch", "num_ctx", "num_gpu", "num_thread", "use_mlock", "use_mmap"),
        *("n_keep", "num_keep"),  # for a context that shifts, as ours never does
        *("backend_sampling", "return_progress", "timings_per_token"),
        # Settings of samplers that are off, since NEUTRAL takes nothing else.
        *("dry_allowed_length", "dry_base", "dry_penalty_last_n", "dry_sequence_breakers"),
        *("dynatemp_exponent", "mirostat_eta", "mirostat_tau", "xtc_threshold"),
    ]
)

# These values mean what leaving the field out means.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "bad_words": ([],),
    "best_of": (1,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "echo": (False,),
    "grammar": ("",),
    "logit_bias": ([],),
    "min_keep": (0, 1),
    "mirostat": (0,),
    "n_probs": (0,),
    "reasoning_format": ("auto", "deepseek"),
    "repeat_last_n": (-1,),
    "return_token_ids": (False,),
    "spaces_between_special_tokens": (False, True),  # vLLM applies it only with a slow tokenizer
    "tfs_z": (1,),
    "top_a": (0,),
    "top_n_sigma": (-1, 0),
    "typ_p": (1,),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "xtc_probability": (0,),
}
