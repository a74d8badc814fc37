"""A config's rope_parameters, from a GGUF file's keys and tables."""

import itertools
import math

import numpy as np

from shardwise.checkpoint.gguf.keys import Json, Keys


def read_rope(keys: Keys) -> Json:
    rope = {"rope_type": "default", "rope_theta": keys.take("rope.freq_base", 10000.0)}
    factor = keys.take("rope.scaling.factor", keys.take("rope.scale_linear", None))
    kind = keys.take("rope.scaling.type", "linear" if factor else "none")
    original = keys.take("rope.scaling.original_context_length", None)
    keys.take("rope.scaling.finetuned", None)
    if kind == "none":
        return rope
    if kind not in ("linear", "yarn") or not factor or (kind == "yarn" and not original):
        raise keys.file.refusal(f"the rotary scaling {kind!r} with the factor {factor} and original length {original}")
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        rope["original_max_position_embeddings"] = original
        for name in ("beta_fast", "beta_slow", "truncate"):
            if (value := keys.take(f"rope.scaling.yarn_{name}", None)) is not None:
                rope[name] = value
    return rope


def llama3_scaling(keys: Keys, rope: Json, head_dim: int) -> Json:
    """The file has only each frequency's divisor, if it has this scaling. Finds the settings that give them all."""
    if not keys.has_tensor("rope_freqs.weight") or rope["rope_type"] != "default":
        return {}
    divisors = keys.take_table("rope_freqs.weight")
    factor, turns = float(divisors.max()), rope["rope_theta"] ** -(np.arange(0, head_dim, 2) / head_dim) / (2 * math.pi)
    # Llama 4 has the same upper and lower limit, so that no frequency lies between them.
    for high, original in itertools.product((4.0, 1.0), (8192, *(1 << power for power in range(4, 21)))):
        unscaled = np.clip((original * turns - 1) / max(high - 1, 1e-9), 0, 1)
        if divisors.shape == turns.shape and np.allclose(divisors * (unscaled + (1 - unscaled) / factor), 1, 1e-5):
            limits = {"low_freq_factor": 1.0, "high_freq_factor": high, "original_max_position_embeddings": original}
            return {"rope_type": "llama3", "factor": factor} | limits
    raise keys.file.refusal("a rope_freqs.weight that is not Llama 3's scaling")


def rotated_part(rotated: int, head_dim: int) -> Json:
    """With a factor that gives `rotated` back, though transformers rounds the product down."""
    factor = rotated / head_dim
    return {"partial_rotary_factor": factor if int(factor * head_dim) == rotated else math.nextafter(factor, 1)}
