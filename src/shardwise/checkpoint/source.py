"""A model's files, in a folder or on the Hugging Face hub, or the one GGUF file that stands for them."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwise.checkpoint.config_builder import build_config
from shardwise.checkpoint.gguf.variants import DEFAULT_TAG, choose_file, models_among, parts_of
from shardwise.errors import InvalidArgument, ShardwiseError, explained
from shardwise.logger import warn
from shardwise.tensors.file_stamps import Stamp, changed, stamp_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

    from shardwise.checkpoint.gguf.model import GgufModel
    from shardwise.checkpoint.hub import Repository
    from shardwise.checkpoint.partial_file import PartialFile

ADAPTER_CONFIG = "adapter_config.json"
EXACT_CLASS = "shardwise_exact_class"  # in tokenizer_config.json: the tokenizer ran as its tokenizer_class
# In transformers' order of preference. Other files in the folder are left alone.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_TOKENIZER_FILES = ("tokenizer_config.json", *_VOCABULARY_FILES)
# All that shapes a usual tokenizer.
TOKENIZER_PARTS = (
    *_TOKENIZER_FILES,
    *("merges.txt", "vocab.txt", "spiece.model", "sentencepiece.bpe.model"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json"),
)
_SMALL_FILES = (*TOKENIZER_PARTS, "preprocessor_config.json", "processor_config.json")
_TAGGED = re.compile(r"(?P<place>.+):(?P<tag>[\w-]+)")
_HUB_ADDRESS = re.compile(r"^(https://)?(hf|huggingface)\.co/")


@dataclass(frozen=True)
class ModelSource:
    """`name` is an absolute path, or else "owner/repo" and then perhaps a subfolder, a GGUF file or ":Q4_K_M"."""

    name: str
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | os.PathLike[str] | None = None
    trust_remote_code: bool = False
    applied_to: "ModelSource | None" = None  # for an adapter, in place of the model that it names
    in_parts: bool = False  # whether weights on the hub are downloaded only as far as they are read
    _config_stamp: Stamp = field(default=(), init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_config_stamp", stamp_of(Path(self.name, "config.json")))

    def check_unchanged(self) -> None:
        """A save may replace the folder between the reading of its config and of its tensors."""
        if stamp_of(Path(self.name, "config.json")) != self._config_stamp:
            raise changed(self.name)

    @staticmethod
    def resolve(model: object) -> str:
        """A source's name, from what the user gave."""
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            raise InvalidArgument(f"A model is a hub name or a folder, not {model!r}.")
        path = Path(model).expanduser()
        is_gguf, tagged = path.suffix.lower() == ".gguf", _TAGGED.fullmatch(str(path))
        if path.is_dir() or (is_gguf and path.exists()) or (tagged and Path(tagged["place"]).is_dir()):
            return str(path.absolute())
        if path.exists():
            raise InvalidArgument(f"{model} is a file. Give the folder that holds config.json and the weights.")
        name = _HUB_ADDRESS.sub("", os.fspath(model)).rstrip("/")
        parts = name.split("/")
        is_local = name.startswith((".", "/", "~")) or (len(parts) > 2 and Path(*parts[:2]).is_dir() and not is_gguf)
        may_be_on_hub = isinstance(model, str) and not is_local and not {"", ".."} & set(parts)
        if is_gguf and not (may_be_on_hub and len(parts) > 2):
            raise InvalidArgument(f'The file {model} does not exist. One on the hub is named "owner/repo/file.gguf".')
        if not may_be_on_hub:
            raise InvalidArgument(f"The folder {model} does not exist.")
        return name

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_absolute()

    @property
    def is_gguf(self) -> bool:
        return bool(self.name.lower().endswith(".gguf") or _TAGGED.fullmatch(self.name)) and not (
            self.is_folder and Path(self.name).is_dir()
        )

    @cached_property
    def _gguf_place(self) -> tuple["ModelSource", str]:
        """The folder or repository, and the file's name in it."""
        if tagged := _TAGGED.fullmatch(self.name):
            home = replace(self, name=tagged["place"])
            return home, choose_file(home._list_files(), tagged["tag"], home.name, home._doubt_about_listing())
        place, _, filename = self.name.rpartition("/")
        return replace(self, name=place or "/"), filename

    @cached_property
    def gguf(self) -> "GgufModel":
        from shardwise.checkpoint.gguf.model import GgufModel

        home, filename = self._gguf_place

        def fetch(filenames: Sequence[str]) -> "list[Path | PartialFile]":
            paths = dict(zip(filenames, home.find_weights(filenames), strict=True))
            if missing := next((name for name, path in paths.items() if path is None), None):
                raise ShardwiseError(f"{home.name} has no {missing}.{home.doubt(missing)}")
            return list(filter(None, paths.values()))

        return GgufModel(filename, fetch)

    @property
    def whole(self) -> "ModelSource":
        """Where the config and the weights are: here, unless this is an adapter or a repository of GGUF files."""
        return self._chain[0]

    @property
    def adapters(self) -> list["ModelSource"]:
        """Those that go onto `whole`, in that order. A model's own folder may hold one."""
        found = [each for each in self._chain if each.applied_to or each.find(ADAPTER_CONFIG)]
        return [each for place, each in enumerate(found) if each.name not in (other.name for other in found[:place])]

    @cached_property
    def _chain(self) -> list["ModelSource"]:
        chain = [self]
        while base := chain[0]._base():
            if not chain[0].applied_to and base.name in (each.name for each in chain if not each.applied_to):
                raise ShardwiseError(f"The adapter {base.name} is its own base. Give the model, with adapter= for it.")
            chain.insert(0, base)
        return chain

    def _base(self) -> "ModelSource | None":
        if self.applied_to or self.is_gguf:
            return self.applied_to
        has_config = self.find("config.json") is not None
        if (adapter := self.read_json(ADAPTER_CONFIG)) is None:
            has_gguf = not has_config and not self.is_folder and models_among(self._list_files())
            return replace(self, name=f"{self.name}:{DEFAULT_TAG}") if has_gguf else None
        if has_config and any(map(self.find, WEIGHT_FILES)):  # trainers also leave a config beside an adapter alone
            return None
        try:
            name = self.resolve(adapter.get("base_model_name_or_path"))
        except InvalidArgument as error:
            raise ShardwiseError(
                f"{self.name} is a PEFT adapter, and the base_model_name_or_path of its config leads nowhere. "
                f"{error} Give the base model, with adapter={self.name!r} (--adapter)."
            ) from None
        return replace(self, name=name, revision=adapter.get("revision"), in_parts=False)

    @cached_property
    def _repository(self) -> "Repository":
        from shardwise.checkpoint.hub import Repository  # ranks import this module, and never need the hub

        return Repository("/".join(self.name.split("/")[:2]), self.revision, self.token, self.cache_dir)

    def _in_repository(self, filename: str = "") -> str:
        return "/".join([*self.name.split("/")[2:], filename])

    def local_folder(self) -> Path | None:
        """Where the files are that need no download."""
        if self.is_gguf:
            return None
        if self.is_folder:
            return Path(self.name)
        snapshot = self._repository.snapshot()
        return snapshot and snapshot / self._in_repository()

    def local_files(self) -> list[Path]:
        """Those that opening it may read, as far as they are on disk. GGUF files are downloaded first."""
        if self.is_gguf:
            home, filename = self._gguf_place
            home.prefetch(parts := parts_of(filename))
            return list(filter(None, map(home.find, parts)))
        self.find(ADAPTER_CONFIG if self.applied_to else "config.json")  # brings the hub's revision up to date
        folder = self.local_folder()
        found = [*folder.glob("*"), *folder.glob("additional_chat_templates/*")] if folder else []
        return sorted(filter(Path.is_file, found))

    def find(self, filename: str) -> Path | None:
        """The file's place on disk, after downloading it if need be."""
        if self.is_gguf:
            return None
        if self.is_folder:
            path = Path(self.name, filename)
            return path if path.is_file() else None
        return self._repository.find(self._in_repository(filename))

    def find_weights(self, filenames: Sequence[str]) -> "list[Path | PartialFile | None]":
        """As `find` does for each, but together, and with `in_parts` only their first bytes."""
        if all(map(self.has_in_parts, filenames)) and filenames:
            return self._repository.find_in_parts(list(map(self._in_repository, filenames)))
        self.prefetch(filenames)
        return list(map(self.find, filenames))

    def has_in_parts(self, filename: str) -> bool:
        return self.in_parts and not self.is_folder and filename.lower().endswith((".safetensors", ".gguf"))

    def commit(self) -> str | None:
        """On the hub, what the revision stands for now."""
        if self.is_folder:
            return None
        tagged = _TAGGED.fullmatch(self.name)
        return (replace(self, name=tagged["place"]) if tagged else self)._repository.commit()

    def prefetch(self, filenames: Iterable[str]) -> None:
        """Downloads these together, so that `find` has them at hand."""
        if not self.is_folder:
            self._repository.prefetch([self._in_repository(name) for name in filenames])

    def find_all(self, patterns: Sequence[str]) -> dict[str, Path]:
        """By name. A pattern's * stays within one folder."""
        if self.is_folder:
            paths = (path for pattern in patterns for path in Path(self.name).glob(pattern) if path.is_file())
            return {path.relative_to(self.name).as_posix(): path for path in paths}
        names = [name for name in self._list_files() if any(Path("/", name).match(f"/{each}") for each in patterns)]
        self.prefetch(names)
        return {name: path for name in names if (path := self.find(name))}

    def _list_files(self) -> list[str]:
        if self.is_folder:
            return [path.relative_to(self.name).as_posix() for path in Path(self.name).rglob("*")]
        prefix = self._in_repository()
        return [name.removeprefix(prefix) for name in self._repository.list_files() if name.startswith(prefix)]

    @property
    def hub_obstacle(self) -> str | None:
        """Why only the cache is used, if it is."""
        return None if self.is_folder else self._repository.obstacle

    @property
    def obstacle_to_listing(self) -> str | None:
        return None if self.is_folder else self.hub_obstacle or self._repository.obstacle_to_listing

    def doubt(self, *filenames: str) -> str:
        """A sentence to add, if any of these files that were not found may exist after all."""
        if not self.hub_obstacle:
            return ""
        unknown = ", ".join(name for name in filenames if self._in_repository(name) in self._repository.unknown)
        return unknown and f" No folder has that name, {self.hub_obstacle}, and the cache lacks {unknown}."

    def _doubt_about_listing(self) -> str:
        return f" Only the cache was searched, since {self.obstacle_to_listing}." if self.obstacle_to_listing else ""

    def _for_transformers(self) -> tuple[str, dict[str, Any]]:
        """A name and options. Given the hub's name, transformers would ask and wait for it again."""
        if self.is_folder:
            return self.name, {}
        if self.hub_obstacle:
            return str(self.local_folder()), {}
        subfolder = self._in_repository().rstrip("/")
        return self._repository.name, self._repository.options | ({"subfolder": subfolder} if subfolder else {})

    def from_pretrained(self, kind: Any, **options: Any) -> Any:
        """Calls that method of a class of transformers on these files."""
        name, located = self._for_transformers()
        if not self.is_folder and not self._repository.can_list():  # it would wait for a listing
            self.prefetch(_SMALL_FILES)
            name, located = str(self.local_folder()), {}
        return kind.from_pretrained(name, **{"trust_remote_code": self.trust_remote_code} | located | options)

    def read_json(self, filename: str) -> dict[str, Any] | None:
        if self.is_gguf:
            return self.gguf.read_json(filename)
        path = self.find(filename)
        if path is None:
            return None
        with explained(f"{path} is not a JSON object"):
            return {**json.loads(path.read_bytes())}

    def read_config(self, overrides: dict[str, Any]) -> "PreTrainedConfig":
        if self.whole is not self:
            return self.whole.read_config(overrides)
        settings = self.read_json("config.json")
        if settings is None:
            advice = self.doubt("config.json") or self._advice_without_config()
            raise ShardwiseError(f"{self.name} has no config.json.{advice}")
        return build_config(self, settings, overrides)

    def _advice_without_config(self) -> str:
        if Path(self.name, "ds_inference_config.json").exists():
            return " DeepSpeed saves none: copy the model's there, or use `shardwise convert` with --config."
        names = self.find_all(["*/*config.json"]) if self.is_folder else self._list_files()
        inner = [path.parent for path in map(Path, names) if path.name in ("config.json", ADAPTER_CONFIG)]
        if inner:  # such as a trainer's checkpoints, or PEFT's named adapters
            return f" For a model or an adapter in a subfolder, give one such as {self.name}/{max(inner)}."
        if self.obstacle_to_listing:
            return f" No folder has that name, and {self.obstacle_to_listing}."
        example = min((path.name for path in Path(self.name).glob("*.gguf")), default="FILE.gguf")
        return f" For a GGUF file, give {self.name}/{example}."

    def runs_own_code(self, config: Any) -> bool:
        classes = getattr(config, "auto_map", None) or ()
        return self.trust_remote_code and any(name.startswith("AutoModel") for name in classes)

    def own_class(self, reference: str) -> Any:
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        if not self.is_folder and self._in_repository() and self.find_all(["*.py"]):  # transformers looks at the root
            return get_class_from_dynamic_module(reference, str(self.local_folder()))
        name, options = self._for_transformers()
        return get_class_from_dynamic_module(reference, name, **options)

    @property
    def tokenizer_source(self) -> "ModelSource":
        """An adapter that brings a tokenizer was trained with it: with its added tokens and its chat template."""
        if any(map(self.find, _VOCABULARY_FILES)):
            return self
        return next((each for each in self._chain[::-1] if any(map(each.find, _VOCABULARY_FILES))), self.whole)

    @property
    def generation_source(self) -> "ModelSource":
        return next((each for each in self._chain[:0:-1] if each.find("generation_config.json")), self.whole)

    def read_tokenizer(self, config: "PreTrainedConfig | None" = None) -> "PreTrainedTokenizerBase | None":
        from transformers import AutoTokenizer, PreTrainedConfig

        if (holder := self.tokenizer_source) is not self:
            borrowed = holder.read_tokenizer(config)
            if borrowed and self.adapters and (template := self.find("chat_template.jinja")):
                with explained(f"{template} cannot be read"):
                    borrowed.chat_template = template.read_text("utf-8-sig")
            return borrowed
        if self.is_gguf:
            return self.gguf.read_tokenizer()
        if not any(map(self.find, _TOKENIZER_FILES)):
            if doubt := self.doubt("tokenizer_config.json"):
                warn(f"{self.name} runs without a tokenizer.{doubt}")
            return None
        if (self.read_json("tokenizer_config.json") or {}).get(EXACT_CLASS):
            config = PreTrainedConfig()  # some model types impose their own class, which splits text otherwise
        with explained(f"The tokenizer of {self.name} cannot be loaded"):
            try:
                tokenizer: PreTrainedTokenizerBase = self.from_pretrained(AutoTokenizer, config=config)
            except Exception:
                for filename in (name for name in _TOKENIZER_FILES if name.endswith(".json")):
                    self.read_json(filename)  # names the damaged file, which transformers does not
                raise
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise ShardwiseError(f"The tokenizer of {self.name} has no vocabulary. Is its tokenizer.json missing?")
        return tokenizer
