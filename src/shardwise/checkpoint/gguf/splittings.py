"""How byte-level tokenizers split a text into words, by tokenizer.ggml.pre, which is all that a file says of this."""

from dataclasses import dataclass

_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",  # Chinese characters and kana
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)


def _by_words(digits: int, letters: str = r"\p{L}") -> str:
    return rf"{_ENDINGS}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: int, ending: str = "", without: str = "", after_marks: str = r"\r\n/") -> str:
    upper, lower = (rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}{without}]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[{after_marks}]*|{_SPACES}"


_O200K = _by_case(3, f"{_ENDINGS}?")
_KIMI = r"\p{Han}+|" + _by_case(3, f"{_ENDINGS}?", without=r"&&[^\p{Han}]", after_marks=r"\r\n")


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]
    composes: bool = False  # Unicode's NFC comes first
    keeps_words: bool = False  # a word that is a token stays whole, as in tiktoken
    adds_bos: bool = False  # unless the file says not


SPLITTINGS = {
    **dict.fromkeys(["gpt-2", "phi-2", "granite-docling"], Splitting((_GPT2,))),
    **dict.fromkeys(["olmo", "mpt"], Splitting((_GPT2,), composes=True)),
    **dict.fromkeys(["smollm", "starcoder", "refact"], Splitting((r"\p{N}", _GPT2))),
    **dict.fromkeys(
        ["llama-bpe", "llama3", "llama-v3", "lfm2"], Splitting((_by_words(3),), keeps_words=True, adds_bos=True)
    ),
    **dict.fromkeys(["dbrx", "smaug-bpe"], Splitting((_by_words(3),))),
    **dict.fromkeys(["glm4", "glm5"], Splitting((_by_words(3),), keeps_words=True)),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], Splitting((_by_words(1),), composes=True)),
    "qwen35": Splitting((_by_words(1, r"\p{L}\p{M}"),), composes=True),
    **dict.fromkeys(["tekken", "pixtral"], Splitting((_by_case(1),), keeps_words=True, adds_bos=True)),
    **dict.fromkeys(["gpt-4o", "llama4"], Splitting((_O200K,))),
    "minimax-m2": Splitting((_O200K,), composes=True),
    "kimi-k2": Splitting((_KIMI,), keeps_words=True),
    "deepseek-v3": Splitting(_DEEPSEEK),
    "bloom": Splitting((r" ?[^(\s|.,!?…。，、।۔،)]+",)),  # noqa: RUF001
}
