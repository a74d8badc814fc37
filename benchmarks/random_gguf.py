"""Writing a shape as a GGUF file of random blocks, which takes as long as the disk does."""

import math
import re

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

_POOL_BLOCKS = 100_003  # a prime, so that rows don't repeat
# Where a block has its float16 factors, if not just one at its start.
_FACTORS = {Type.Q4_K: slice(0, 4), Type.Q5_K: slice(0, 4), Type.Q6_K: slice(208, 210)}
_FOR_SHORT_ROWS = {Type.Q4_K: Type.Q5_0, Type.Q6_K: Type.Q8_0, Type.IQ4_XS: Type.IQ4_NL}


def type_of(shape, name, mix):
    """As llama.cpp makes such a file. Beside Q4_0, the head is Q8_0 and not Q6_K."""
    if len(shape.tensors[name]) == 1 or re.search("gate_inp|conv1d|bias", name):
        return Type.F32
    if shape.architecture == "gpt-oss":
        return Type.MXFP4 if "_exps" in name else Type.Q8_0
    kind = _wanted_type(shape, name, mix)
    fits = shape.tensors[name][-1] % gguf.GGML_QUANT_SIZES[kind][0] == 0
    return kind if fits else _FOR_SHORT_ROWS[kind]


def _wanted_type(shape, name, mix):
    if name.endswith("token_embd.weight") or name == "output.weight":
        return Type.Q8_0 if mix in ("Q4_0", "Q8_0") else Type.Q6_K
    if mix == "Q4_K_M" and re.search(r"attn_v\.|attn_qkv|ffn_down", name):
        layer, layers = int(name.split(".")[1]), shape.keys["block_count"]
        has_more_bits = layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2
        return Type.Q6_K if has_more_bits else Type.Q4_K
    return Type.Q5_K if mix == "IQ4_XS" and "attn_v" in name else Type[mix.removesuffix("_M")]


def active_bytes(shape, mix):
    """What decoding one token reads. A float32 matrix counts as 16 bits, which is how shardwise holds it."""
    head = "output.weight" if "output.weight" in shape.tensors else "token_embd.weight"
    total = 0
    for name, sizes in shape.tensors.items():
        weights, size = gguf.GGML_QUANT_SIZES[kind := type_of(shape, name, mix)]
        share = shape.keys["expert_used_count"] / shape.keys["expert_count"] if "_exps" in name else 1
        if name == head or "token_embd" not in name:
            total += share * math.prod(sizes) * (2 if kind == Type.F32 else size / weights)
    return total


def random_gguf(path, shape, mix):
    """Keeps the file if it is there."""
    if path.exists():
        return path
    generator, writer = np.random.default_rng(0), gguf.GGUFWriter(path.with_suffix(".part"), shape.architecture)
    writer.add_tokenizer_model("none")
    for key, value in shape.keys.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{shape.architecture}.{key}", value, kind)
    types = {name: type_of(shape, name, mix) for name in shape.tensors}
    for name, sizes in shape.tensors.items():
        size = math.prod(gguf.quant_shape_to_byte_shape(sizes, types[name]))
        writer.add_tensor_info(name, sizes, np.dtype(np.float32), size, raw_dtype=types[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, sizes in shape.tensors.items():
        if types[name] == Type.F32:
            writer.write_tensor_data(_floats(generator, name, sizes).astype(np.float32))
        else:
            writer.write_tensor_data(_blocks(generator, types[name], _deviation(name, sizes), math.prod(sizes)))
    writer.close()
    return path.with_suffix(".part").rename(path)


def _deviation(name, sizes):
    """Layers add little to a token's embedding, so tokens stay distinct and routers spread them over the experts."""
    if "token_embd" in name:
        return 0.1
    return (0.03 if re.search("attn_output|ssm_out|ffn_down", name) else 1) / math.sqrt(sizes[-1])


def _floats(generator, name, sizes):
    if "rope_freqs" in name:
        return np.where(np.arange(sizes[0]) < sizes[0] // 4, 1, 1e30)
    if re.search("attn_[qk]_norm", name):  # Gemma 4 has no other scale for its scores
        return np.full(sizes, sizes[0] ** -0.25)
    if re.search("norm|output_scale", name):
        return np.ones(sizes)
    if name.endswith("ssm_a"):  # with the bias below, a state loses 1% to 20% of itself with each token
        return -generator.uniform(0.5, 8, sizes)
    if "ssm_dt" in name:
        return np.full(sizes, -4)
    return generator.normal(0, 0.002 if "bias" in name else _deviation(name, sizes), sizes)


def _blocks(generator, kind, deviation, weights):
    length, size = gguf.GGML_QUANT_SIZES[kind]
    pool = generator.integers(256, size=(min(weights // length, _POOL_BLOCKS), size), dtype=np.uint8)
    if kind == Type.MXFP4:
        pool[:, 0] = 127 + round(math.log2(deviation / 2.9))
        return np.resize(pool, (weights // length, size))
    if kind == Type.Q8_0:
        pool[pool == 128] = 0  # quantizers never write -128
    factors = pool[:, _FACTORS.get(kind, slice(0, 2))].view(np.float16)
    factors[:] = generator.choice([-1, 1], (len(pool), 1))  # of either sign, since the codes' mean is not 0
    factors *= deviation / gguf.dequantize(pool[:100], kind).std()
    return np.resize(pool, (weights // length, size))
