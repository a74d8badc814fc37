"""Guessing which option was meant by a name that we do not have. A wrong guess is worse than none."""

from collections.abc import Collection

# Each of our options, and what other libraries call the same thing.
_SYNONYMS = {
    "tp": "tensor_parallel_size tp_size tp_degree mp_size",
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "expert_parallel": "enable_expert_parallel",
    "cluster": "distributed_executor_backend",
    "devices": "device device_map",
    "dtype": "torch_dtype",
    "kv_dtype": "kv_cache_dtype",
    "quantize": "quantization",
    "threads": "num_threads n_threads",
    "max_context": "max_model_len n_ctx ctx_size context_length max_seq_len max_length",
    "memory_fraction": "gpu_memory_utilization",
    "config_overrides": "hf_overrides",
    "task": "runner convert",
    "cache_dir": "download_dir",
    "token": "hf_token use_auth_token",
    "adapter": "lora lora_request lora_path adapter_path",
    "adapters": "enable_lora lora_modules loras max_loras max_lora_rank",
    "draft": "draft_model speculative_model assistant_model",
    "draft_tokens": "num_speculative_tokens",
    "max_tokens": "max_new_tokens max_completion_tokens max_output_tokens n_predict",
    "min_tokens": "min_new_tokens",
    "temperature": "temp",
    "repetition_penalty": "repeat_penalty",
    "n": "num_return_sequences",
    "num_beams": "beam_width",
    "logprobs": "top_logprobs",
    "stop": "stop_strings stop_sequences",
    "stop_token_ids": "eos_token_id",
    "json_schema": "guided_json guided_decoding structured_outputs",
    "regex": "guided_regex",
    "choice": "guided_choice",
    "grammar": "guided_grammar",
    "system": "system_prompt",
    "output": "output_dir",
    "resume": "resume_from_checkpoint auto_resume_from_checkpoints",
    "epochs": "num_train_epochs num_epochs",
    "steps": "max_steps iters",
    "learning_rate": "lr",
    "lr_scheduler": "lr_scheduler_type lr_schedule scheduler schedule",
    "warmup_steps": "warmup num_warmup_steps",
    "max_length": "max_seq_length max_seq_len sequence_len cutoff_len",
    "packing": "sample_packing",
    "beta": "dpo_beta rl_beta pref_beta",
    "eval_data": "eval_dataset test_datasets validation_file val_data valid_data",
    "eval_fraction": "val_set_size val_size test_size eval_ratio",
    "eval_steps": "steps_per_eval eval_every eval_interval",
    "save_steps": "save_every",
    "micro_batch_size": "per_device_train_batch_size",
    "activation_checkpointing": "gradient_checkpointing grad_checkpoint",
    "mixed_precision": "bf16",
    "zero": "zero_stage",
    "lora": "use_peft",
    "lora_rank": "lora_r",
    "lora_alpha": "alpha",
    "lora_targets": "lora_target_modules target_modules lora_target",
    "rslora": "use_rslora peft_use_rslora",
    "dora": "use_dora peft_use_dora",
    "r": "rank lora_rank",
    "tp_size": "size",
}
# One letter away from an option of ours, but words in their own right.
_NO_TYPOS = ("model", "tokens", "tokenize", "host", "hosts", "share", "speed", "step", "top")
_SHORTEST_WORD = 4  # a letter changes the meaning of a shorter one, as in top_a or ep


def synonym_among(name: str, known: Collection[str]) -> str | None:
    return next((ours for ours, theirs in _SYNONYMS.items() if ours in known and name in theirs.split()), None)


def typo_among(name: str, known: Collection[str]) -> str | None:
    """The one that differs only in case and separators, or by one slip of a finger."""
    plain = name.lower().replace("-", "_")
    found = [each for each in known if each.replace("_", "") == plain.replace("_", "")]
    if not found and plain not in _NO_TYPOS:
        found = [each for each in known if _is_typo(plain.split("_"), each.split("_"))]
    return found[0] if len(found) == 1 else None


def _is_typo(words: list[str], meant: list[str]) -> bool:
    pairs = [pair for pair in zip(words, meant, strict=False) if pair[0] != pair[1]]
    if len(words) != len(meant) or len(pairs) != 1:
        return False
    word, right = pairs[0]
    if len(right) < _SHORTEST_WORD or abs(len(word) - len(right)) > 1:
        return False
    return bool(_shortened(word) & _shortened(right))


def _shortened(word: str) -> set[str]:
    """Two words share one of these if a letter was added, lost, changed or moved."""
    return {word, *(word[:index] + word[index + 1 :] for index in range(len(word)))}
