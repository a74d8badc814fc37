"""The architectures that can be read, by their names in GGUF files."""

from collections.abc import Callable

from shardwise.checkpoint.gguf.architectures import deepseek, gemma, gpt, lfm2, llama, mamba, qwen
from shardwise.checkpoint.gguf.architectures.common import Original
from shardwise.checkpoint.gguf.file import GgufFile
from shardwise.checkpoint.gguf.keys import Keys
from shardwise.errors import ShardwiseError, explained

ARCHITECTURES: dict[str, Callable[[Keys], Original]] = {
    "bloom": gpt.bloom,
    "deepseek2": deepseek.deepseek_v3,
    "deepseek32": deepseek.deepseek_v32,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "glm-dsa": deepseek.glm_moe_dsa,
    "glm4moe": deepseek.glm4_moe,
    "gpt-oss": gpt.gpt_oss,
    "gpt2": gpt.gpt2,
    "gptneox": gpt.gpt_neox,
    "granite": mamba.granite,
    "granitehybrid": mamba.granite_hybrid,
    "lfm2": lfm2.lfm2,
    "lfm2moe": lfm2.lfm2_moe,
    "llama": llama.llama,
    "llama4": llama.llama4,
    "minimax-m2": llama.minimax_m2,
    "mistral3": llama.mistral3,
    "nemotron_h": mamba.nemotron_h,
    "nemotron_h_moe": mamba.nemotron_h,
    "phi3": llama.phi3,
    "qwen2": qwen.qwen2,
    "qwen2moe": qwen.qwen2_moe,
    "qwen2vl": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen35": qwen.qwen3_5,
    "qwen35moe": qwen.qwen3_5_moe,
    "qwen3moe": qwen.qwen3_moe,
    "qwen3next": qwen.qwen3_next,
    "qwen3vl": qwen.qwen3,
    "qwen3vlmoe": qwen.qwen3_moe,
}


def read_original(file: GgufFile) -> Original:
    architecture = str(file.metadata.get("general.architecture"))
    if (kind := file.metadata.get("general.type", "model")) != "model":
        raise file.refusal(f"general.type = {kind!r}")
    if architecture not in ARCHITECTURES:
        raise ShardwiseError(
            f"{file.path} has the architecture {architecture!r}, which is not supported in GGUF files. "
            f"These are: {', '.join(ARCHITECTURES)}. Use the original model."
        )
    if "prism.hadamard.version" in file.metadata:
        raise file.refusal("weights that are rotated by a Hadamard transform")
    with explained(f"The metadata of {file.path} is not valid"):
        keys = Keys(file, architecture)
        original = ARCHITECTURES[architecture](keys)
    keys.refuse_the_rest()
    return original
