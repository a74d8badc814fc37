"""Writers of published layouts. Each rounds a matrix, and returns its parts and the values that they stand for."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

from support.models import edit_json, saved
from support.quantized import E2M1


def packed(values, bits, axis, order=None):
    """Into 32-bit words, from the low bits."""
    count = 32 // bits
    values = torch.nn.functional.pad(values.long().movedim(axis, -1), (0, -values.shape[axis] % count))
    fields = values.unflatten(-1, (-1, count))[..., order or list(range(count))]
    return (fields << bits * torch.arange(count)).sum(-1).to(torch.int32).movedim(-1, axis).contiguous()


def _rounded(weight, bits, tile, symmetric, shuffled=False, scale_dtype=torch.float16):
    """Signed codes, or e4m3 if `bits` is None. Neighbouring scales differ clearly."""
    inputs, generator = weight.shape[1], torch.Generator().manual_seed(int(weight.abs().sum() * 1000))
    row_of, group_of = (torch.arange(count) // (size or count) for count, size in zip(weight.shape, tile, strict=True))
    if shuffled:
        group_of = group_of[torch.randperm(inputs, generator=generator)]
    grid, half = (int(row_of.max()) + 1, int(group_of.max()) + 1), 1 << bits - 1 if bits else 448
    scales = ((0.1 + 0.3 * torch.rand(grid, generator=generator)) / half).to(scale_dtype)
    zeros = torch.randint(-half, half, grid, generator=generator) * (not symmetric)
    scale, zero = (each[row_of][:, group_of].float() for each in (scales, zeros))
    codes = (weight / scale + zero).clamp(-half, half - 1)
    codes = codes.round().long() if bits else codes.to(torch.float8_e4m3fn)
    return codes, scales, zeros, group_of.int(), (codes.float() - zero) * scale


def gptq(weight, settings):
    bits, half, size = settings["bits"], 1 << settings["bits"] - 1, max(settings["group_size"], 0)
    codes, scales, zeros, groups, values = _rounded(
        weight, bits, (1, size), settings.get("sym", True), settings.get("desc_act")
    )
    less = int(settings.get("checkpoint_format", "gptq") == "gptq")
    if "meta" in settings:  # as GPTQModel did
        words = packed(zeros.T + half, bits, 1) - less * packed(torch.ones(1, 32 // bits), bits, 1)
    else:
        words = packed((zeros.T + half - less) % (2 * half), bits, 1)
    return {"qweight": packed(codes.T + half, bits, 0), "qzeros": words, "scales": scales.T, "g_idx": groups}, values


def awq(weight, settings):
    codes, scales, zeros, _, values = _rounded(weight, 4, (1, max(settings["group_size"], 0)), symmetric=False)
    qweight, qzeros = (packed(each.T + 8, 4, 1, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values


def auto_round(weight, settings):
    packing = settings.get("packing_format", "auto_round:auto_gptq")
    if packing.endswith("llm_compressor"):
        return _compressed_fp4(weight, settings["group_size"])
    if packing.endswith("awq"):
        return awq(weight, settings)
    parts, values = gptq(weight, settings | {"checkpoint_format": "gptq" if packing.endswith("gptq") else "gptq_v2"})
    return {name: part for name, part in parts.items() if name != "g_idx"}, values


def _fp4(weight, size):
    """Packed codes, scales for groups of `size`, the global scale that multiplies them, and the values."""
    groups, levels = weight.unflatten(1, (-1, size)), torch.from_numpy(E2M1)
    largest = groups.abs().amax(2) / 6
    if size == 32:
        scales, factor = (largest.log2().ceil() + 127).to(torch.uint8), None
        widened = (scales.float() - 127).exp2()
    else:  # a power of two, so that dividing by its inverse gives the same bits; each matrix has its own
        factor = (largest.max() / 448).log2().ceil().exp2() * 2 ** (int(weight.abs().sum() * 1000) % 4)
        scales = (largest / factor).to(torch.float8_e4m3fn)
        widened = scales.float() * factor
    codes = ((groups / widened[..., None])[..., None] - levels).abs().argmin(-1)
    values, codes = (levels[codes] * widened[..., None]).flatten(1), codes.flatten(1).to(torch.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4, scales, factor, values


def _compressed_fp4(weight, size):
    codes, scales, factor, values = _fp4(weight, size)
    parts = {"weight_packed": codes, "weight_scale": scales}
    global_scales = {"weight_global_scale": 1 / factor[None], "input_global_scale": torch.ones(1)} if factor else {}
    return parts | global_scales, values


def mxfp4(weight, settings):
    return _compressed_fp4(weight, 32)


def modelopt(weight, settings):
    algorithm = settings["quant_algo"]
    if algorithm.endswith("FP4"):
        codes, scales, factor, values = _fp4(weight, 16 if algorithm.endswith("NVFP4") else 32)
        global_scales = {"weight_scale_2": factor, "input_scale": torch.ones(())} if factor else {}
        return {"weight": codes, "weight_scale": scales} | global_scales, values
    if algorithm == "FP8":
        return fp8(weight, settings)
    block = [1, 32] if algorithm == "MXFP8" else [settings["group_size"]] * 2
    parts, values = fp8(weight, settings | {"weight_block_size": block})
    scales = parts.pop("weight_scale_inv")
    return parts | {"weight_scale": scales if algorithm == "MXFP8" else scales[:, None, :, None]}, values


def fp8(weight, settings):
    block = settings.get("weight_block_size")
    tile = block or (1 if settings["quant_method"] == "fbgemm_fp8" else None, None)
    codes, scales, *_, values = _rounded(weight, None, tile, symmetric=True, scale_dtype=torch.float32)
    if block == [1, 32] or settings.get("scale_fmt") == "ue8m0":
        scales = scales.log2().ceil().exp2()
        values = (
            codes.float()
            * scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: len(codes), : codes.shape[1]]
        )
        scales = scales.to(torch.float8_e8m0fnu)
        scales = scales.view(torch.uint8) if block == [1, 32] else scales
    if "weight_block_size" in settings and not block:  # as Mistral's are
        return {"weight": codes, "weight_scale_inv": scales[0, 0], "activation_scale": torch.ones(())}, values
    if block:
        return {"weight": codes, "weight_scale_inv": scales}, values
    return {"weight": codes, "weight_scale": scales if tile[0] else scales[0, 0], "input_scale": torch.ones(())}, values


def compressed_tensors(weight, settings):
    scheme = settings["config_groups"]["group_0"]["weights"]
    if (scheme["type"], scheme["num_bits"]) == ("float", 4):
        return _compressed_fp4(weight, scheme["group_size"])
    tiles = {"tensor": (None, None), "channel": (1, None), "group": (1, scheme.get("group_size"))}
    tile, symmetric = tiles.get(scheme["strategy"], scheme.get("block_structure")), scheme.get("symmetric", True)
    bits, shuffled = scheme["num_bits"] if scheme["type"] == "int" else None, scheme.get("actorder") == "group"
    codes, scales, zeros, groups, values = _rounded(weight, bits, tile, symmetric, shuffled, torch.bfloat16)
    parts = {"weight_scale": scales[0] if scheme["strategy"] == "tensor" else scales, "input_scale": torch.ones(1)}
    zeros = zeros.reshape(parts["weight_scale"].shape).to(torch.int8)
    if settings["format"] == "pack-quantized":
        half = 1 << bits - 1
        parts |= {"weight_packed": packed(codes + half, bits, 1), "weight_shape": torch.tensor(weight.shape)}
        zeros = packed(zeros.long() + half, bits, 0) if tile[0] == 1 else zeros
    else:
        parts["weight"] = codes.to(torch.int8) if bits else codes
    parts |= {} if symmetric else {"weight_zero_point": zeros}
    return parts | ({"weight_g_idx": groups} if shuffled else {}), values


NF4 = [-1, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500, 0]
NF4 += [0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1]
BNB_FP4 = [sign * level / 192 for sign in (1, -1) for level in (0, 1, 128, 192, 64, 96, 32, 48)]


def _nearest(values, size, levels):
    """Codes and the largest magnitude of each block of the flattened values, and what those stand for."""
    blocks = torch.nn.functional.pad(values.flatten(), (0, -values.numel() % size)).view(-1, size)
    largest = blocks.abs().amax(1)
    codes = ((blocks / largest[:, None])[..., None] - levels).abs().argmin(-1).flatten()[: values.numel()]
    return codes, largest, levels[codes] * largest.repeat_interleave(size)[: len(codes)]


def bitsandbytes(weight, settings):
    if not settings.get("load_in_4bit"):
        largest = weight.abs().amax(1)
        codes = (weight * 127 / largest[:, None]).round().to(torch.int8)
        parts = {"weight": codes, "SCB": largest, "weight_format": torch.tensor(0, dtype=torch.uint8)}
        return parts, codes * (largest[:, None] / 127)
    table = settings["bnb_4bit_quant_type"]
    levels = torch.tensor(NF4 if table == "nf4" else BNB_FP4)
    codes, largest, _ = _nearest(weight, 64, levels)
    state = {"quant_type": table, "blocksize": 64, "dtype": "float32", "shape": list(weight.shape)}
    parts = {"": (codes[::2] << 4 | codes[1::2]).to(torch.uint8)[:, None], ".absmax": largest, ".quant_map": levels}
    if settings.get("bnb_4bit_use_double_quant"):
        offset, nested_levels = largest.mean(), torch.linspace(-1, 1, 256) ** 3
        inner, outer, largest = _nearest(largest - offset, 256, nested_levels)
        largest = largest + offset
        parts |= {".absmax": inner.to(torch.uint8), ".nested_absmax": outer, ".nested_quant_map": nested_levels}
        state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": offset.item()}
    parts[f".quant_state.bitsandbytes__{table}"] = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    values = levels[codes] * largest.repeat_interleave(64)[: len(codes)]
    return {f"weight{ending}": each for ending, each in parts.items()}, values.view(weight.shape)


WRITERS = {"gptq": gptq, "awq": awq, "fp8": fp8, "fbgemm_fp8": fp8, "compressed-tensors": compressed_tensors}
WRITERS |= {"auto-round": auto_round, "mxfp4": mxfp4, "mxfp8": fp8, "modelopt": modelopt, "bitsandbytes": bitsandbytes}


def parts_of(module, weight, settings):
    parts, values = WRITERS[settings["quant_method"]](weight, settings)
    return {f"{module}.{name}": part.contiguous() for name, part in parts.items()}, values


def stack_parts(name, stack, settings, transposed):
    """Of a tensor [experts, outputs, inputs], or else [experts, inputs, outputs]."""
    turned = (lambda each: each.mT if each.ndim == 3 else each) if transposed else (lambda each: each)
    experts, values = zip(*(WRITERS[settings["quant_method"]](each, settings) for each in turned(stack)), strict=True)
    parts = {part: torch.stack([each[part] for each in experts]) for part in experts[0]}
    if settings["quant_method"] == "mxfp4":
        parts = {"_blocks": parts["weight_packed"].unflatten(2, (-1, 16)), "_scales": parts["weight_scale"]}
    else:
        endings = {"weight": "", "weight_scale_inv": "_scale_inv"}  # also right for a module's name + ".weight"
        parts = {endings.get(part, f"_{part}"): turned(each) for part, each in parts.items()}
    return {name + ending: each.contiguous() for ending, each in parts.items()}, turned(torch.stack(values))


def in_layers(name):
    return (".layers." in name or ".h." in name) and not name.endswith(".gate")


def publish(model, folder, settings, chosen=in_layers):
    """Saves the model with the chosen matrices quantized, and returns it holding their dequantized values."""
    file = saved(model, folder) / "model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(file).items()}
    dense, transposed = dict(tensors), {name for name, each in model.named_modules() if isinstance(each, Conv1D)}
    for name, weight in dense.items():
        if weight.ndim == 2 and name.endswith(".weight") and chosen(module := name.removesuffix(".weight")):
            parts, values = parts_of(module, weight.T if module in transposed else weight, settings)
            dense[name] = (values.T if module in transposed else values).contiguous()
            del tensors[name]
            tensors |= parts
        elif weight.ndim == 3 and name.endswith(("_proj", "put_linear.weight")) and chosen(name):
            by_input = model.config.model_type in ("gpt_oss", "llama4_text")
            parts, values = stack_parts(name, tensors.pop(name), settings, by_input)
            dense[name] = values.contiguous()
            tensors |= parts
    reference = type(model).from_pretrained(
        None, config=model.config, state_dict=dense, attn_implementation="eager", experts_implementation="eager"
    )
    save_file(tensors, file)
    edit_json(folder / "config.json", quantization_config=settings)
    return reference
