"""From the contents of a config.json to a transformers config, as AutoConfig does it, but with overrides."""

from typing import TYPE_CHECKING, Any

from shardwise.checkpoint.overrides import overridden
from shardwise.errors import ShardwiseError, explained

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from shardwise.checkpoint.source import ModelSource


def build_config(source: "ModelSource", settings: dict[str, Any], overrides: dict[str, Any]) -> "PreTrainedConfig":
    from transformers import CONFIG_MAPPING, PreTrainedConfig
    from transformers.configuration_utils import get_configuration_file

    if "configuration_files" in settings:  # one for each range of transformers versions
        settings = source.read_json(get_configuration_file(settings["configuration_files"])) or settings
    settings = dict(PreTrainedConfig._decode_special_floats(settings))  # JSON has no infinity
    settings |= _quantization(source, settings)
    model_type = overrides.get("model_type", settings.get("model_type"))
    if model_type == "mistral" and "layer_types" in settings | overrides:  # as AutoConfig does
        model_type = settings["model_type"] = "ministral"
    if model_type == "kimi_k2" and _names_only_deepseek_code(settings):
        # Its tokenizer needs trust_remote_code, which would otherwise run a copy of DeepSeek-V3's code too.
        model_type = settings["model_type"] = "deepseek_v3"
        settings.pop("auto_map", None)
    own_code = (settings | overrides).get("auto_map") or {}
    own_config = source.trust_remote_code and own_code.get("AutoConfig")
    if not own_config and (not isinstance(model_type, str) or model_type not in CONFIG_MAPPING):
        advice = " It brings its own code, which trust_remote_code=True runs." * ("auto_map" in settings)
        raise ShardwiseError(f"The config.json of {source.name} has the unknown model_type {model_type!r}.{advice}")
    with explained(f"The config.json of {source.name} is not valid"):
        config_class = source.own_class(own_config) if own_config else CONFIG_MAPPING[str(model_type)]
        # Overrides go in before the config derives values, such as head_dim, from them.
        config: PreTrainedConfig = config_class.from_dict(overridden(settings, overrides, config_class))
    return config


def _names_only_deepseek_code(settings: dict[str, Any]) -> bool:
    return all("_deepseek.DeepseekV3" in str(each) for each in settings.get("auto_map", {}).values())


def _quantization(source: "ModelSource", settings: dict[str, Any]) -> dict[str, Any]:
    """The quantization_config, which some writers keep in a place of their own."""
    text = settings.get("text_config")
    inner = text.get("quantization_config") if isinstance(text, dict) else None
    stated = settings.get("quantization_config") or settings.get("compression_config") or inner
    stated = stated or source.read_json("hf_quant_config.json")
    if isinstance(stated, dict) and str(stated.get("quant_method", "modelopt")).startswith("modelopt"):
        own = stated["quantization"] if isinstance(stated.get("quantization"), dict) else stated
        if "quant_algo" in own:  # None if only the cache is to be rounded
            stated = own["quant_algo"] and own | {"quant_method": "modelopt"}
    return {"quantization_config": stated} if stated else _early_gptq(source)


def _early_gptq(source: "ModelSource") -> dict[str, Any]:
    gptq = source.read_json("quantize_config.json")
    if gptq is None:
        return {}
    found: dict[str, Any] = {"quantization_config": {"quant_method": "gptq"} | gptq}
    stated, usual = gptq.get("model_file_base_name"), f"gptq_model-{gptq.get('bits')}bit-{gptq.get('group_size')}g"
    filename = f"{stated or usual}.safetensors"
    if source.find(filename) if source.is_folder else stated not in (None, "model"):
        found["transformers_weights"] = filename
    return found
