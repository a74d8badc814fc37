"""The contents of a generation_config.json, from a GGUF file."""

from shardwise.checkpoint.gguf.file import GgufFile
from shardwise.checkpoint.gguf.keys import Json
from shardwise.errors import explained
from shardwise.logger import warn

ENDS_OF_TURN = frozenset(
    [
        *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|eom|>", "<|end_of_text|>"),  # Llama
        *("<end_of_turn>", "<turn|>", "<|tool_response>", "<eos>"),  # Gemma
        *("<|return|>", "<|call|>"),  # gpt-oss
        *("<|im_end|>", "<|end|>", "<|endoftext|>", "[e~["),
    ]
)
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"} | {
    name: name for name in ("top_k", "top_p", "min_p")
}


def read_generation(file: GgufFile) -> Json:
    suppressed = file.metadata.get("tokenizer.ggml.suppress_tokens")
    with explained(f"The metadata of {file.path} is not valid"):
        settings = {"eos_token_id": _stop_ids(file)} | _sampling(file)
    return settings | ({"suppress_tokens": suppressed} if suppressed else {})


def _stop_ids(file: GgufFile) -> list[int]:
    """A file names one of the original's end tokens, so the usual others count too, as in llama.cpp."""
    named = [file.metadata.get(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom")]
    tokens = file.metadata.get("tokenizer.ggml.tokens", ())
    usual = {text: index for index, text in enumerate(tokens) if text in ENDS_OF_TURN}
    if "<|return|>" in usual:  # gpt-oss ends its reasoning with <|end|>, and then answers
        usual.pop("<|end|>", None)
    return sorted({*usual.values(), *(index for index in named if index is not None)})


def _sampling(file: GgufFile) -> Json:
    prefix = "general.sampling."
    stated = {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}
    if ignored := [prefix + key for key in ("xtc_probability", "mirostat") if stated.get(key)]:
        warn(f"{file.path.name} sets {', '.join(ignored)}, which shardwise does not apply.")
    settings = {ours: stated[key] for key, ours in _SAMPLING.items() if key in stated}
    settings = {name: round(value, 6) if isinstance(value, float) else value for name, value in settings.items()}
    if stated.get("penalty_last_n") == 0:
        settings.pop("repetition_penalty", None)
    if settings.get("top_k", 0) < 0:
        settings["top_k"] = 0
    if settings.get("temperature", 1) <= 0:
        return {name: value for name, value in settings.items() if name == "repetition_penalty"}
    return settings | {"do_sample": True} if settings.keys() - {"repetition_penalty"} else settings
