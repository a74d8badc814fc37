"""A model's files, in a folder or on the Hugging Face hub, or the one GGUF file that stands for them."""

import json
import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwise.checkpoint.overrides import overridden
from shardwise.checkpoint.stamps import Stamp, changed, stamp_of
from shardwise.errors import InvalidArgument, ShardwiseError, explained, notice

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

    from shardwise.checkpoint.gguf.model import GgufModel

ADAPTER_CONFIG = "adapter_config.json"
EXACT_CLASS = "shardwise_exact_class"  # in tokenizer_config.json: the tokenizer ran as its tokenizer_class
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "tekken.json")


@dataclass(frozen=True)
class ModelSource:
    name: str
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | os.PathLike[str] | None = None
    trust_remote_code: bool = False
    _out_of_reach: set[str] = field(default_factory=set, init=False)
    _config_stamp: Stamp = field(default=(), init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_config_stamp", stamp_of(Path(self.name, "config.json")))

    def check_unchanged(self) -> None:
        """A save may replace the folder between the reading of its config and of its tensors."""
        if stamp_of(Path(self.name, "config.json")) != self._config_stamp:
            raise changed(self.name)

    @staticmethod
    def resolve(model: object) -> str:
        """The absolute path of a folder or a GGUF file, a hub name, or a hub name followed by a GGUF file's."""
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            raise InvalidArgument(f"A model is a hub name or a folder, not {model!r}.")
        path = Path(model).expanduser()
        is_gguf = path.suffix.lower() == ".gguf"
        if path.is_dir() or (is_gguf and path.exists()):
            return str(path.absolute())
        if path.exists():
            raise InvalidArgument(f"{model} is a file. Give the folder that holds config.json and the weights.")
        may_be_on_hub = isinstance(model, str) and not model.startswith((".", "/", "~"))
        if is_gguf and not (may_be_on_hub and len(path.parts) > 2):
            raise InvalidArgument(f'The file {model} does not exist. One on the hub is named "owner/repo/file.gguf".')
        if not is_gguf and not (may_be_on_hub and str(model).count("/") < 2):
            raise InvalidArgument(f"The folder {model} does not exist.")
        return str(model)

    @property
    def is_gguf(self) -> bool:
        return self.name.lower().endswith(".gguf") and not Path(self.name).is_dir()

    @cached_property
    def gguf(self) -> "GgufModel":
        from shardwise.checkpoint.gguf.model import GgufModel

        parts = Path(self.name).parts
        cut = len(parts) - 1 if self.is_folder else 2
        home = replace(self, name=str(Path(*parts[:cut])))

        def fetch(filename: str) -> Path:
            if path := home.find(filename):
                return path
            raise ShardwiseError(f"{home.name} has no {filename}.{home.doubt(filename)}")

        return GgufModel("/".join(parts[cut:]), fetch)

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_absolute()

    @property
    def hub_options(self) -> dict[str, Any]:
        return {"revision": self.revision, "token": self.token, "cache_dir": self.cache_dir}

    def local_folder(self) -> Path | None:
        """Where the files are that need no download."""
        if self.is_gguf:
            return None
        if self.is_folder:
            return Path(self.name)
        config = self._cached("config.json")
        return Path(config).parent if isinstance(config, str) else None

    def find(self, filename: str) -> Path | None:
        """The file's place on disk, after downloading it if need be."""
        if self.is_gguf:
            return None
        if self.is_folder:
            path = Path(self.name, filename)
            return path if path.is_file() else None
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        with explained(f"{self.name} is not a folder, and its {filename} cannot be fetched from the hub"):
            try:
                return Path(hf_hub_download(self.name, filename, **self.hub_options))
            except EntryNotFoundError as error:
                if isinstance(error, LocalEntryNotFoundError) and self._cached(filename) is None:
                    self._out_of_reach.add(filename)
                return None

    def doubt(self, *filenames: str) -> str:
        """A sentence to add, if any of these files that were not found may exist after all."""
        unknown = ", ".join(name for name in filenames if name in self._out_of_reach)
        return unknown and f" No folder has that name, the hub cannot be reached, and the cache lacks {unknown}."

    def _cached(self, filename: str) -> object:
        """A path, a mark that the hub has no such file, or None."""
        from huggingface_hub import try_to_load_from_cache

        with explained(f"{self.name} is neither a folder nor a hub name", InvalidArgument):
            cache_dir = Path(self.cache_dir) if self.cache_dir else None
            return try_to_load_from_cache(self.name, filename, cache_dir, self.revision)

    def read_json(self, filename: str) -> dict[str, Any] | None:
        if self.is_gguf:
            return self.gguf.read_json(filename)
        path = self.find(filename)
        if path is None:
            return None
        with explained(f"{path} is not a JSON object"):
            return {**json.loads(path.read_bytes())}

    def read_config(self, overrides: dict[str, Any]) -> "PreTrainedConfig":
        from transformers import CONFIG_MAPPING, PreTrainedConfig
        from transformers.configuration_utils import get_configuration_file

        settings = self.read_json("config.json")
        if settings is None and (adapter := self.read_json(ADAPTER_CONFIG)) is not None:
            base = adapter.get("base_model_name_or_path") or "the one that it was trained on"
            raise ShardwiseError(
                f"{self.name} is a PEFT adapter, not a model. Give its base model, {base}, with "
                f"adapter={self.name!r} (--adapter)."
            )
        if settings is None:
            example = min((path.name for path in Path(self.name).glob("*.gguf")), default="FILE.gguf")
            advice = f" For a GGUF file, give {self.name}/{example}."
            if Path(self.name, "ds_inference_config.json").exists():
                advice = " DeepSpeed saves none: copy the model's there, or use `shardwise convert` with --config."
            raise ShardwiseError(f"{self.name} has no config.json.{self.doubt('config.json') or advice}")
        if "configuration_files" in settings:  # one for each range of transformers versions
            settings = self.read_json(get_configuration_file(settings["configuration_files"])) or settings
        settings = dict(PreTrainedConfig._decode_special_floats(settings))  # JSON has no infinity
        if not settings.get("quantization_config"):
            settings |= self._older_quantization(settings)
        model_type = overrides.get("model_type", settings.get("model_type"))
        if model_type == "mistral" and "layer_types" in settings | overrides:  # as AutoConfig does
            model_type = settings["model_type"] = "ministral"
        own_config = self.trust_remote_code and settings.get("auto_map", {}).get("AutoConfig")
        if not own_config and (not isinstance(model_type, str) or model_type not in CONFIG_MAPPING):
            advice = " It brings its own code, which trust_remote_code=True runs." * ("auto_map" in settings)
            raise ShardwiseError(f"The config.json of {self.name} has the unknown model_type {model_type!r}.{advice}")
        with explained(f"The config.json of {self.name} is not valid"):
            config_class = self.own_class(own_config) if own_config else CONFIG_MAPPING[str(model_type)]
            # Overrides go in before the config derives values, such as head_dim, from them.
            config: PreTrainedConfig = config_class.from_dict(overridden(settings, overrides, config_class))
        return config

    def _older_quantization(self, settings: dict[str, Any]) -> dict[str, Any]:
        """What early versions of compressed-tensors and AutoGPTQ kept in places of their own."""
        if settings.get("compression_config"):
            return {"quantization_config": settings["compression_config"]}
        gptq = self.read_json("quantize_config.json")
        if gptq is None:
            return {}
        found: dict[str, Any] = {"quantization_config": {"quant_method": "gptq"} | gptq}
        stated, usual = gptq.get("model_file_base_name"), f"gptq_model-{gptq.get('bits')}bit-{gptq.get('group_size')}g"
        filename = f"{stated or usual}.safetensors"
        if self.find(filename) if self.is_folder else stated not in (None, "model"):
            found["transformers_weights"] = filename
        return found

    def runs_own_code(self, config: Any) -> bool:
        return self.trust_remote_code and any(name.startswith("AutoModel") for name in getattr(config, "auto_map", ()))

    def own_class(self, reference: str) -> Any:
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        return get_class_from_dynamic_module(reference, self.name, **self.hub_options)

    def read_tokenizer(self, config: "PreTrainedConfig | None" = None) -> "PreTrainedTokenizerBase | None":
        from transformers import AutoTokenizer, PreTrainedConfig

        if self.is_gguf:
            return self.gguf.read_tokenizer()
        if not any(map(self.find, _TOKENIZER_FILES)):
            if doubt := self.doubt("tokenizer_config.json"):
                notice(f"{self.name} runs without a tokenizer.{doubt}")
            return None
        if (self.read_json("tokenizer_config.json") or {}).get(EXACT_CLASS):
            config = PreTrainedConfig()  # some model types impose their own class, which splits text otherwise
        with explained(f"The tokenizer of {self.name} cannot be loaded"):
            try:
                tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                    self.name, config=config, trust_remote_code=self.trust_remote_code, **self.hub_options
                )
            except Exception:
                for filename in (name for name in _TOKENIZER_FILES if name.endswith(".json")):
                    self.read_json(filename)  # names the damaged file, which transformers does not
                raise
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise ShardwiseError(f"The tokenizer of {self.name} has no vocabulary. Is its tokenizer.json missing?")
        return tokenizer
