"""Compares the gradients of every type in support/zoo.py with one process's, on a mesh.

Run it as `.venv/bin/python tests/sweep_training.py MESH [TYPE ...]`, with a MESH from MESHES.
It prints each type that differs or is refused.
"""

import logging
import sys
import traceback

import torch

import shardwise as sw
from shardwise.modules.outputs import tensors_in
from shardwise.nn.placed import placement_of
from shardwise.train.layout import boxes
from support import zoo

MESHES = {
    "1d": {"tp": 2, "dp": 2},
    "2d": {"tp": 4, "mode": "2d"},
    "3d": {"tp": 8, "mode": "3d"},
    "pp": {"tp": 1, "pp": 2},
}


def loss_of(model, inputs):
    output = model(**inputs)
    return output.loss if "labels" in inputs else next(tensors_in(output)).nan_to_num(0, 0, 0).sin().mean()


def compare(mesh, name, causal):
    whole, inputs = zoo.build(name, causal), zoo.inputs_for("text" if causal else zoo.OTHERS[name][1])
    inputs |= {"labels": inputs["input_ids"].clone()} if causal else {}
    if mesh.mode != "1d":  # the rows must divide
        turns = [lambda each: each, lambda each: each.flip(0)] * (mesh._sides.rows // 2)
        inputs = {key: torch.cat([turn(each) for turn in turns]) for key, each in inputs.items()}
    for module in whole.modules():
        settings = vars(getattr(module, "config", module))
        settings.update({key: 0.0 for key in settings if key.endswith("layerdrop")})
    try:
        torch.manual_seed(0)
        loss_of(whole, inputs).backward()
    except Exception as error:
        return f"transformers raises {error!r}"
    model = sw.parallelize(whole, mesh=mesh)
    options = {"zero": 3, "activation_checkpointing": True, "sequence_parallel": "full width" not in str(model.plan)}
    sw.train.prepare(model, torch.optim.SGD, **options)
    torch.manual_seed(0)
    sw.train.forward_backward(model, [inputs], compute_loss=loss_of, weight=lambda _: 1)
    norm = sw.train.clip_grad_norm(model, torch.inf)
    gradients = {key: each.grad for key, each in whole.named_parameters() if each.grad is not None}
    torch.testing.assert_close(norm, torch.nn.utils.get_total_norm(gradients.values()), rtol=1e-4, atol=0)
    for key, own in model.named_parameters():
        expected = gradients.get(key)
        for box in () if expected is None else boxes(key, own.grad, placement_of(model)):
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
