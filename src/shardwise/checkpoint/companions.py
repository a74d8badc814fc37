"""The files that go with a model's weights: its tokenizer, its processor and its own code."""

from collections.abc import Mapping
from pathlib import Path

from shardwise.checkpoint.source import ModelSource
from shardwise.errors import ShardwiseError, explained, warn

_PROCESSOR = "*processor_config.json"
_TOKENIZER = (
    *("tokenizer*.json", "tekken.json", "*vocab*.json", "*vocab*.txt", "*merges.txt", "*.codes", "dict.txt"),
    *("*.model", "*.spm", "*.tiktoken", "*.tokenizer", "special_tokens_map.json", "added_tokens.json"),
    *("normalizer.json", "chat_template.*", "additional_chat_templates/*.jinja"),
)


class Companions:
    """A folder's are read at once, since it may be gone by the time of a save. The hub's are fetched only then."""

    def __init__(self, source: ModelSource, only_code: bool = False, with_tokenizer: bool = True) -> None:
        of_model = ["*.py"] * source.trust_remote_code + [_PROCESSOR] * (not only_code)
        wanted = [(source.whole, of_model)]
        if with_tokenizer and not only_code:
            wanted.append((source.tokenizer_source, list(_TOKENIZER)))
        self._on_hub = [(each, patterns) for each, patterns in wanted if not each.is_folder]
        self._files = [_read(each, patterns) for each, patterns in wanted if each.is_folder]

    def write(self, folder: Path) -> None:
        for files in [*self._files, *(_fetch(*each) for each in self._on_hub)]:
            for name, data in files.items():
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(data)


def _fetch(source: ModelSource, patterns: list[str]) -> Mapping[str, bytes]:
    obstacle: object
    try:
        files, obstacle = _read(source, patterns), source.obstacle_to_listing
    except ShardwiseError as error:  # no reason to lose the weights
        cached = source.local_folder()
        files, obstacle = _read(ModelSource(str(cached)), patterns) if cached else {}, error
    if obstacle:
        warn(f"Only the cached tokenizer and processor files of {source.name} are saved: {obstacle}")
    return files


def _read(source: ModelSource, patterns: list[str]) -> Mapping[str, bytes]:
    with explained(f"The files of {source.name} cannot be read"):
        return {name: path.read_bytes() for name, path in source.find_all(patterns).items()}
