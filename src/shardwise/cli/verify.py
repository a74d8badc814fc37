"""`shardwise verify`."""

from typing import Annotated

from shardwise.cli.flags import Keywords, ModelClass, UnquantizedModel, flag
from shardwise.config import Options
from shardwise.errors import InvalidArgument, ShardwiseError
from shardwise.host import Host
from shardwise.planning.model_config import ModelConfig


def verify(
    model: UnquantizedModel,
    prompt: Annotated[str | None, flag("TEXT", "The text to compare on. By default, a short built-in one.")] = None,
    model_class: ModelClass = None,
    *,
    options: Keywords,
) -> None:
    """Check that the sharded model gives transformers' outputs, layer by layer.

    It runs in float32 unless --dtype says otherwise, and needs memory for an unsharded copy of the model too.
    """
    options = {"dtype": "float32"} | options
    checked = Options(**options)
    if checked.random_weights:
        raise InvalidArgument("verify needs the model's own weights, so it cannot take --random-weights.")
    if checked.quantize or checked.kv_dtype != "auto":
        raise InvalidArgument(
            "verify compares with transformers, which has no --quantize or --kv-dtype. Leave them out."
        )
    checked.refuse_decoding("verify compares the model's own layers with those of transformers")
    from shardwise.cli import comparison

    model_config = ModelConfig(model, checked, Host())
    if checked.adapter is not None or model_config.adapter_sources:
        raise InvalidArgument(
            "verify compares with transformers alone, so it cannot take --adapter or an adapter's folder. Verify the "
            "base model, or the folder that `shardwise convert --adapter` writes."
        )
    if getattr(model_config.config, "quantization_config", None):
        raise InvalidArgument(
            f"verify compares with transformers, so it takes no quantized or GGUF model such as {model}."
        )
    if model_config.is_optimized_causal_lm and model_class is None:
        dtype, comparisons = comparison.of_decoder(model_config, options, prompt)
    else:
        dtype, comparisons = comparison.of_module(model_config, options, prompt, model_class)
    width = max(len(each.name) for each in comparisons)
    for each in comparisons:
        verdict = "ok" if each.agrees else "DIFFERS"
        print(f"{each.name:<{width}}  difference {each.difference:.1e}  allowed {each.allowed:.1e}  {verdict}")
    if first := next((each for each in comparisons if not each.agrees), None):
        raise ShardwiseError(f"The first layer that differs from transformers is {first.name}.")
    print(f"All layers and outputs match transformers in {dtype}.")
