"""A model's files, in a folder or on the Hugging Face hub."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwise.checkpoint.overrides import overridden
from shardwise.errors import InvalidArgument, ShardwiseError, explained

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "tekken.json")


@dataclass(frozen=True)
class ModelSource:
    name: str
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | os.PathLike[str] | None = None
    trust_remote_code: bool = False

    @staticmethod
    def resolve(model: object) -> str:
        """A folder's absolute path, or a hub name."""
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            raise InvalidArgument(f"A model is a hub name or a folder, not {model!r}.")
        path = Path(model).expanduser()
        if path.is_dir():
            return str(path.absolute())
        if path.exists():
            raise InvalidArgument(f"{model} is a file. Give the folder that holds config.json and the weights.")
        if not isinstance(model, str) or model.startswith((".", "/", "~")) or model.count("/") > 1:
            raise InvalidArgument(f"The folder {model} does not exist.")
        return model

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_absolute()

    @property
    def hub_options(self) -> dict[str, Any]:
        return {"revision": self.revision, "token": self.token, "cache_dir": self.cache_dir}

    def local_folder(self) -> Path | None:
        """Where the files are that need no download."""
        if self.is_folder:
            return Path(self.name)
        from huggingface_hub import try_to_load_from_cache

        with explained(f"{self.name} is neither a folder nor a hub name", InvalidArgument):
            cache_dir = Path(self.cache_dir) if self.cache_dir else None
            config = try_to_load_from_cache(self.name, "config.json", cache_dir, self.revision)
        return Path(config).parent if isinstance(config, str) else None

    def find(self, filename: str) -> Path | None:
        """The file's place on disk, after downloading it if need be."""
        if self.is_folder:
            path = Path(self.name, filename)
            return path if path.is_file() else None
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        with explained(f"{self.name} is not a folder, and its {filename} cannot be fetched from the hub"):
            try:
                return Path(hf_hub_download(self.name, filename, **self.hub_options))
            except EntryNotFoundError:
                return None

    def read_json(self, filename: str) -> dict[str, Any] | None:
        path = self.find(filename)
        if path is None:
            return None
        with explained(f"{path} is not a JSON object"):
            return {**json.loads(path.read_bytes())}

    def read_config(self, overrides: dict[str, Any]) -> "PreTrainedConfig":
        from transformers import CONFIG_MAPPING

        settings = self.read_json("config.json")
        if settings is None:
            where = "" if self.is_folder else " in the cache, and the hub has none or cannot be reached"
            raise ShardwiseError(f"{self.name} has no config.json{where}.")
        model_type = overrides.get("model_type", settings.get("model_type"))
        if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
            raise ShardwiseError(f"The config.json of {self.name} has the unknown model_type {model_type!r}.")
        if self.trust_remote_code and "AutoModelForCausalLM" in settings.get("auto_map", {}):
            raise ShardwiseError(
                f"{self.name} brings its own model code, which shardwise cannot split. Leave "
                f"trust_remote_code off to run it as the standard {model_type}."
            )
        with explained(f"The config.json of {self.name} is not valid"):
            config_class = CONFIG_MAPPING[model_type]
            # Overrides go in before the config derives values, such as head_dim, from them.
            config: PreTrainedConfig = config_class.from_dict(overridden(settings, overrides, config_class))
        return config

    def read_tokenizer(self, config: "PreTrainedConfig | None" = None) -> "PreTrainedTokenizerBase | None":
        from transformers import AutoTokenizer

        if not any(map(self.find, _TOKENIZER_FILES)):
            return None
        with explained(f"The tokenizer of {self.name} cannot be loaded"):
            tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                self.name, config=config, trust_remote_code=self.trust_remote_code, **self.hub_options
            )
        return tokenizer
