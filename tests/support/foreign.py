"""Saving a model as transformers-neuronx and DeepSpeed do."""

import json
import re

import torch

_BY_OUTPUTS = r"\.([qkv]_proj|qkv_proj|gate_proj|(gate_)?up_proj|fc1|fc_in|query_key_value|dense_h_to_4h)\.\w+$"
_BY_INPUTS = r"(o_proj|out_proj|down_proj|fc2|fc_out|dense|dense_4h_to_h|lm_head)\.weight$"


def save_as_neuronx(model, folder):
    model.config.save_pretrained(folder)
    inner = folder / "pytorch_model.bin"
    inner.mkdir()
    files = {name: f"p{index}.{name}" for index, name in enumerate(model.state_dict())}
    for name, tensor in model.state_dict().items():
        torch.save(tensor, inner / files[name])
    (inner / "key_to_filename.json").write_text(json.dumps(files))
    return folder


def save_as_deepspeed(model, folder):
    """On two ranks, unevenly, with the config that a user would add. Unlike DeepSpeed, it reorders nothing."""
    model.config.save_pretrained(folder)

    def piece(name, tensor, rank):
        axis = 0 if re.search(_BY_OUTPUTS, name) else 1 if re.search(_BY_INPUTS, name) else None
        return tensor if axis is None else tensor.tensor_split([tensor.shape[axis] * 3 // 4], axis)[rank]

    tensors = list(model.state_dict().items())
    size, files = len(tensors) // 8 + 1, []
    for part in range(8):
        for rank in range(2):
            files.append(f"tp_{rank:02}_{part:02}.pt")
            pieces = {name: piece(name, each, rank) for name, each in tensors[part * size :][:size]}
            torch.save(pieces, folder / files[-1])
    torch.save({}, folder / "non-tp.pt")
    listing = {"type": "ds_model", "base_dir": "elsewhere", "checkpoints": {"non_tp": ["non-tp.pt"], "tp": files}}
    listing |= {"version": 1.0, "parallelization": "tp", "tp_size": 2, "dtype": "float32"}
    (folder / "ds_inference_config.json").write_text(json.dumps(listing))
    return folder
