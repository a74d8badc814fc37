"""The tokenizer in a GGUF file. transformers' reader silently splits words as GPT-2 does where it knows no better."""

from collections.abc import Mapping
from typing import Any

from gguf.constants import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from shardwise.checkpoint.gguf.file import GgufFile
from shardwise.checkpoint.gguf.generation import ENDS_OF_TURN
from shardwise.checkpoint.gguf.splittings import SPLITTINGS, Splitting
from shardwise.errors import ShardwiseError, explained

# Converters often mistype these, and llama.cpp overrules that too. Gemma 4's it makes ordinary on purpose.
_CONTROLS = ENDS_OF_TURN | {
    *("<|im_start|>", "<start_of_turn>"),
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>'),
}


def read_tokenizer(file: GgufFile) -> PreTrainedTokenizerBase | None:
    keys = _keys_of(file)
    kind, splitting = keys.get("model", "none"), SPLITTINGS.get(str(keys.get("pre", "")))
    if kind in ("none", "no_vocab"):
        return None
    if kind not in ("llama", "gemma4") and not (kind == "gpt2" and splitting):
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
        keys["token_type"] = [TokenType.CONTROL if text in _CONTROLS else role for text, role in typed]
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
        adds = {"bos": kind != "gpt2" or bool(splitting and splitting.adds_bos), "eos": False}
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


def _byte_level(keys: Mapping[str, Any], splitting: Splitting) -> Tokenizer:
    vocabulary = {token: index for index, token in enumerate(keys["tokens"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, _stated_merges(keys), ignore_merges=splitting.keeps_words))
    if splitting.composes:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
    return tokenizer


def _sentencepiece(keys: Mapping[str, Any]) -> Tokenizer:
    tokens, kinds = keys["tokens"], keys["token_type"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    merges = _stated_merges(keys) if keys["model"] == "gemma4" else _scored_merges(keys, vocabulary)
    unknown = next((token for token, kind in zip(tokens, kinds, strict=True) if kind == TokenType.UNKNOWN), None)
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    encoding: list[Any] = [normalizers.Replace(" ", "▁")]
    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if keys.get("add_space_prefix", keys["model"] == "llama"):
        encoding, decoding = [normalizers.Prepend("▁"), *encoding], [*decoding, decoders.Strip(" ", 1, 0)]
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return tokenizer


def _stated_merges(keys: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [tuple(merge.split(" ")) for merge in keys["merges"]]


def _scored_merges(keys: Mapping[str, Any], vocabulary: Mapping[str, int]) -> list[tuple[str, str]]:
    """It joins the pair that makes the token with the best score, so any way to cut a token in two is a merge."""
    tokens, kinds = keys["tokens"], keys["token_type"]
    best_first = sorted(range(len(tokens)), key=lambda index: -keys["scores"][index])
    joined = (tokens[index] for index in best_first if kinds[index] == TokenType.NORMAL)
    pairs = ((token[:cut], token[cut:]) for token in joined for cut in range(1, len(token)))
    return [(left, right) for left, right in pairs if left in vocabulary and right in vocabulary]
