"""Compares the gradients of every type in support/zoo.py with one process's, on a mesh.

Run it as `.venv/bin/python tests/sweep_training.py MESH [TYPE ...]`, with a MESH from MESHES.
It prints each type that differs or is refused.
"""

import inspect
import logging
import sys
import traceback

import torch

import shardwise as sw
from shardwise.autoshard.modules.outputs import tensors_in
from shardwise.distributed.mesh import rank_mesh
from shardwise.global_tensor import as_local
from shardwise.nn.mesh_state import mesh_state_of
from shardwise.train.boxes import boxes
from support import zoo

MESHES = {
    "dp": {"tp": 1, "dp": 2},
    "1d": {"tp": 2, "dp": 2},
    "2d": {"tp": 4, "mode": "2d"},
    "3d": {"tp": 8, "mode": "3d"},
    "pp": {"tp": 1, "pp": 2},
}
ROW_LENGTHS = torch.tensor([[32], [20], [11]])  # out of 32


def loss_of(model, inputs):
    output = model(**inputs)
    loss = output.get("loss")
    return next(tensors_in(output)).nan_to_num(0, 0, 0).sin().mean() if loss is None else loss


def labelled(model, inputs):
    """What makes the model give its own loss, if it has one. The rows have different numbers of labels."""
    kind, takes = type(model).__name__, inspect.signature(model.forward).parameters
    if "return_loss" in takes:
        return {"return_loss": True}
    if "labels" not in takes:
        return {}
    if "Classification" in kind:
        return {"labels": torch.tensor([0, 1, 1])}
    if "Detection" in kind:
        boxes = [torch.linspace(0.1, 0.5, 4 * count).view(count, 4) for count in (1, 4, 2)]
        return {"labels": [{"class_labels": torch.arange(len(each)) % 2, "boxes": each} for each in boxes]}
    if "Segmentation" in kind:
        return {
            "labels": (torch.arange(32 * 32).view(32, 32) % 2).where(torch.arange(32) < ROW_LENGTHS[..., None], 255)
        }
    if "Electra" in kind and "PreTraining" in kind:
        return {"labels": inputs["input_ids"] % 2}
    ids = inputs.get("decoder_input_ids", inputs.get("input_ids", torch.arange(3, 12).view(3, 3)))
    labels = ids.masked_fill(torch.arange(ids.shape[1]) > ids.shape[1] * ROW_LENGTHS // 32, -100)
    return {"labels": labels} | ({"output_router_logits": True} if hasattr(model, "router_aux_loss_coef") else {})


def compare(mesh, name, causal):
    whole, inputs = zoo.build(name, causal), zoo.inputs_for("text" if causal else zoo.OTHERS[name][1])
    if mesh.dp > 1:
        inputs |= labelled(whole, inputs)
    elif causal:
        inputs["labels"] = inputs["input_ids"].clone()
    if mesh.mode != "1d":  # the rows must divide
        turns = [lambda each: each, lambda each: each.flip(0)] * (rank_mesh(mesh).grid.rows // 2)
        inputs = {key: torch.cat([turn(each) for turn in turns]) for key, each in inputs.items()}
    for module in whole.modules():
        settings = vars(getattr(module, "config", module))
        settings.update({key: 0.0 for key in settings if key.endswith("layerdrop")})
    try:
        torch.manual_seed(0)
        (expected_loss := loss_of(whole, inputs)).backward()
    except Exception as error:
        return f"transformers raises {error!r}"
    model = sw.parallelize(whole, mesh=mesh)
    options = {"zero": 3, "activation_checkpointing": True, "sequence_parallel": "full width" not in str(model.plan)}
    sw.train.prepare(model, torch.optim.SGD, **options)
    torch.manual_seed(0)
    divided = inputs if "image_grid_thw" in inputs else mesh.split_batch(inputs)  # patches are no rows
    loss = sw.train.forward_backward(model, [divided], compute_loss=loss_of)
    torch.testing.assert_close(loss, expected_loss.detach(), rtol=1e-4, atol=1e-6)
    norm = sw.train.clip_grad_norm(model, torch.inf)
    gradients = {key: each.grad for key, each in whole.named_parameters() if each.grad is not None}
    torch.testing.assert_close(norm, torch.nn.utils.get_total_norm(gradients.values()), rtol=1e-4, atol=0)
    for key, own in model.named_parameters():
        expected = gradients.get(key)
        with as_local():
            gradient = own.grad
        for box in () if expected is None else boxes(key, gradient, mesh_state_of(model)):
            place = tuple(slice(start, start + size) for start, size in zip(box.start, box.values.shape, strict=True))
            tolerance = 1e-3 * float(expected.abs().max()) + 1e-6 * float(norm)
            torch.testing.assert_close(box.values, expected[place], rtol=0, atol=tolerance, msg=f"{key} differs")


def on_rank(mesh, types):
    logging.disable(logging.WARNING)
    matching = 0
    for name, causal in types:
        try:
            fault = compare(sw.Mesh(**mesh), name, causal)
        except Exception:
            fault = traceback.format_exc(limit=-3)
        matching += not fault
        if fault and not sw.Mesh().rank:
            print(f"{name}: {fault}", flush=True)
        torch.distributed.barrier()
    return matching


if __name__ == "__main__":
    types = [*((name, False) for name in zoo.OTHERS), *((name, True) for name in [*zoo.HYBRID, *zoo.CAUSAL])]
    types = [each for each in types if each[0] in sys.argv[2:] or not sys.argv[2:]]
    mesh = MESHES[sys.argv[1]]
    ranks = mesh["tp"] * mesh.get("dp", 1) * mesh.get("pp", 1)
    print(f"{min(sw.launch(on_rank, mesh, types, ranks=ranks, threads=1))} of {len(types)} match")
