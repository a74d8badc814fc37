"""Choosing among the GGUF files of a repository by their quantization, as llama.cpp's `-hf owner/repo:Q4_K_M` does."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from shardwise.errors import ShardwiseError

DEFAULT_TAG = "latest"
_USUAL = "Q4_K_M"
_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
_SPLIT = re.compile(r"-\d{5}-of-(\d{5})(\.gguf)$", re.IGNORECASE)
_NO_MODEL = re.compile(r"mmproj|^imatrix|[-._]imatrix\.gguf$", re.IGNORECASE)


def models_among(filenames: Iterable[str]) -> dict[str, str]:
    """One file of each model, by its name without the ending."""
    files = [name for name in filenames if _ENDING.search(name) and not _NO_MODEL.search(PurePosixPath(name).name)]
    return {_ENDING.sub("", name): name for name in sorted(files, reverse=True)}


def parts_of(name: str) -> list[str]:
    """The names of all the files of a model, given any of them."""
    count = int(split[1]) if (split := _SPLIT.search(name)) else 1
    return [_SPLIT.sub(rf"-{number:05}-of-\1\2", name) for number in range(1, max(count, 1) + 1)]


def choose_file(filenames: Iterable[str], tag: str, place: str, doubt: str = "") -> str:
    models = models_among(filenames)
    if tag == DEFAULT_TAG and len(models) == 1:
        return next(iter(models.values()))
    wanted = re.escape(_USUAL if tag == DEFAULT_TAG else tag)
    found = [name for name in models if re.search(rf"(^|[-._/]){wanted}($|[-./])", name, re.IGNORECASE)]
    plain = [name for name in found if re.search(rf"(?<!UD-){wanted}$", name, re.IGNORECASE)]  # beside a variant of it
    if len(chosen := plain or found) == 1:
        return models[chosen[0]]
    listed = ", ".join(sorted(models[name] for name in chosen or models)) or "none"
    raise ShardwiseError(
        f"{place} has {'several GGUF files' if chosen else 'no GGUF file'} for {tag}. Name one as {place}/FILE.gguf. "
        f"It has {listed}.{doubt}"
    )
