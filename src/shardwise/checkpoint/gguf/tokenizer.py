"""The tokenizer in a GGUF file. transformers' reader silently splits words as GPT-2 does where it knows no better."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gguf.constants import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from shardwise.checkpoint.gguf.file import GgufFile
from shardwise.errors import ShardwiseError, explained

_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ENDS_OF_TURN = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
)
_MARKS_OF_TURNS = frozenset([*_ENDS_OF_TURN, "<|im_start|>", "<start_of_turn>"])


def _by_words(digits: int) -> str:
    return rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: int, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class _Splitting:
    patterns: tuple[str, ...]
    composes: bool = False  # Unicode's NFC comes first
    is_tiktoken: bool = False  # a word that is a token stays whole, and a text starts with BOS unless the file says not


# By tokenizer.ggml.pre, which is all that a file says of this.
_SPLITTINGS = {
    **dict.fromkeys(["gpt-2", "phi-2"], _Splitting((_GPT2,))),
    **dict.fromkeys(["olmo", "mpt"], _Splitting((_GPT2,), composes=True)),
    **dict.fromkeys(["smollm", "starcoder", "refact"], _Splitting((r"\p{N}", _GPT2))),
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3"], _Splitting((_by_words(3),), is_tiktoken=True)),
    **dict.fromkeys(["dbrx", "smaug-bpe"], _Splitting((_by_words(3),))),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _Splitting((_by_words(1),), composes=True)),
    "tekken": _Splitting((_by_case(1),), is_tiktoken=True),
    "gpt-4o": _Splitting((_by_case(3, f"{_ENDINGS}?"),)),
    "bloom": _Splitting((r" ?[^(\s|.,!?…。，、।۔،)]+",)),  # noqa: RUF001
}


def stop_ids(file: GgufFile) -> list[int]:
    """A file names one of the original's end tokens, so the usual others count too, as in llama.cpp."""
    keys = _keys_of(file)
    named = [keys[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in keys]
    return sorted({*named, *(index for index, text in enumerate(keys.get("tokens", ())) if text in _ENDS_OF_TURN)})


def read_tokenizer(file: GgufFile) -> PreTrainedTokenizerBase | None:
    keys = _keys_of(file)
    kind, splitting = keys.get("model", "none"), _SPLITTINGS.get(keys.get("pre", ""))
    if kind in ("none", "no_vocab"):
        return None
    if kind != "llama" and not (kind == "gpt2" and splitting):
        raise ShardwiseError(
            f"The tokenizer in {file.path} is of the kind {kind!r} and splits words as {keys.get('pre')!r}, which is "
            "not supported. Give the original model's name or folder as tokenizer."
        )
    with explained(f"The tokenizer in {file.path} is not valid"):
        typed = list(
            zip(keys["tokens"], keys.get("token_type") or [TokenType.NORMAL] * len(keys["tokens"]), strict=True)
        )
        while typed and typed[-1][1] == TokenType.UNUSED and typed[-1][0].startswith("[PAD"):  # rows with no token
            typed.pop()
        tokens = keys["tokens"] = [text for text, _ in typed]
        # Converters often mistype these, and llama.cpp overrules that too.
        keys["token_type"] = [TokenType.CONTROL if text in _MARKS_OF_TURNS else role for text, role in typed]
        backend = _byte_level(keys, splitting) if kind == "gpt2" and splitting else _sentencepiece(keys)
        # Phi-3's added tokens swallow the spaces after them, and its file does not say so.
        strips = kind == "llama" and file.metadata["general.architecture"] == "phi3"
        backend.add_tokens(
            [
                AddedToken(
                    text,
                    special=role != TokenType.USER_DEFINED,
                    normalized=False,
                    rstrip=strips and text not in ("<unk>", "<s>", "<|endoftext|>"),
                )
                for text, role in zip(tokens, keys["token_type"], strict=True)
                if role in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
            ]
        )
        roles = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
        ids = {ours: keys[key] for ours, theirs in roles.items() if (key := f"{theirs}_token_id") in keys}
        adds = {"bos": kind == "llama" or bool(splitting and splitting.is_tiktoken), "eos": False}
        added = [role for role, usual in adds.items() if role in ids and keys.get(f"add_{role}_token", usual)]
        backend.post_processor = processors.TemplateProcessing(
            single=[each for each in ("bos", "$A", "eos") if each in (*added, "$A")],
            special_tokens=[{"id": role, "ids": [ids[role]], "tokens": [tokens[ids[role]]]} for role in added],
        )
        return PreTrainedTokenizerFast(
            tokenizer_object=backend,
            chat_template=file.metadata.get("tokenizer.chat_template"),
            **{f"{role}_token": tokens[index] for role, index in ids.items()},
        )


def _keys_of(file: GgufFile) -> dict[str, Any]:
    prefix = "tokenizer.ggml."
    return {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}


def _byte_level(keys: Mapping[str, Any], splitting: _Splitting) -> Tokenizer:
    vocabulary = {token: index for index, token in enumerate(keys["tokens"])}
    merges = [tuple(merge.split(" ")) for merge in keys["merges"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.is_tiktoken))
    if splitting.composes:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
    return tokenizer


def _sentencepiece(keys: Mapping[str, Any]) -> Tokenizer:
    """It joins the pair that makes the token with the best score, so any way to cut a token in two is a merge."""
    tokens, kinds = keys["tokens"], keys["token_type"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    best_first = sorted(range(len(tokens)), key=lambda index: -keys["scores"][index])
    joined = (tokens[index] for index in best_first if kinds[index] == TokenType.NORMAL)
    pairs = ((token[:cut], token[cut:]) for token in joined for cut in range(1, len(token)))
    merges = [(left, right) for left, right in pairs if left in vocabulary and right in vocabulary]
    unknown = next((token for token, kind in zip(tokens, kinds, strict=True) if kind == TokenType.UNKNOWN), None)
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    encoding: list[Any] = [normalizers.Replace(" ", "▁")]
    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if keys.get("add_space_prefix", True):
        encoding, decoding = [normalizers.Prepend("▁"), *encoding], [*decoding, decoders.Strip(" ", 1, 0)]
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return tokenizer
