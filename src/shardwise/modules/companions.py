"""The files that go with a model's weights: its tokenizer, its processor and its own code."""

from collections.abc import Mapping
from pathlib import Path

from shardwise.checkpoint.source import ModelSource
from shardwise.errors import explained, notice

_PROCESSOR = "*processor_config.json"
_TOKENIZER = (
    *("tokenizer*.json", "tekken.json", "*vocab*.json", "*vocab*.txt", "*merges.txt", "*.codes", "dict.txt"),
    *("*.model", "*.spm", "*.tiktoken", "*.tokenizer", "special_tokens_map.json", "added_tokens.json"),
    *("normalizer.json", "chat_template.*", "additional_chat_templates/*.jinja"),
)


class Companions:
    """A folder's are read at once, since it may be gone by the time of a save. The hub's are fetched only then."""

    def __init__(self, source: ModelSource, only_code: bool = False, with_tokenizer: bool = True) -> None:
        self._source = source
        self._patterns = ["*.py"] if source.trust_remote_code else []
        if not only_code:
            self._patterns += [_PROCESSOR, *_TOKENIZER] if with_tokenizer else [_PROCESSOR]
        self._files = self._read(Path(source.name)) if source.is_folder else None

    def write(self, folder: Path) -> None:
        for name, data in (self._read(self._fetch()) if self._files is None else self._files).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)

    def _fetch(self) -> Path | None:
        from huggingface_hub import snapshot_download

        try:
            return Path(snapshot_download(self._source.name, allow_patterns=self._patterns, **self._source.hub_options))
        except Exception as error:  # no reason to lose the weights
            notice(f"Only the cached tokenizer and processor files of {self._source.name} are saved: {error}")
            return self._source.local_folder()

    def _read(self, folder: Path | None) -> Mapping[Path, bytes]:
        if folder is None:
            return {}
        with explained(f"The files of {self._source.name} cannot be read"):
            paths = (path for pattern in self._patterns for path in folder.glob(pattern) if path.is_file())
            return {path.relative_to(folder): path.read_bytes() for path in paths}
