"""Compares the gradients of every type in support/zoo.py with one process's, on two replicas of two ranks.

Run it as `.venv/bin/python tests/sweep_training.py [TYPE ...]`. It prints each type that differs or is refused.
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


def loss_of(model, inputs):
    output = model(**inputs)
    return output.loss if "labels" in inputs else next(tensors_in(output)).nan_to_num(0, 0, 0).sin().mean()


def compare(name, causal):
    whole, inputs = zoo.build(name, causal), zoo.inputs_for("text" if causal else zoo.OTHERS[name][1])
    inputs |= {"labels": inputs["input_ids"].clone()} if causal else {}
    for module in whole.modules():
        settings = vars(getattr(module, "config", module))
        settings.update({key: 0.0 for key in settings if key.endswith("layerdrop")})
    try:
        torch.manual_seed(0)
        loss_of(whole, inputs).backward()
    except Exception as error:
        return f"transformers raises {error!r}"
    model = sw.parallelize(whole, mesh=sw.Mesh(tp=2, dp=2))
    options = {"zero": 3, "activation_checkpointing": True, "sequence_parallel": "full width" not in str(model.plan)}
    sw.train.prepare(model, torch.optim.SGD, **options)
    torch.manual_seed(0)
    loss_of(model, inputs).backward()
    norm = sw.train.clip_grad_norm(model, torch.inf)
    gradients = {key: each.grad for key, each in whole.named_parameters() if each.grad is not None}
    torch.testing.assert_close(norm, torch.nn.utils.get_total_norm(gradients.values()), rtol=1e-4, atol=0)
    for key, expected in gradients.items():
        for box in boxes(key, model.get_parameter(key).grad, placement_of(model)):
            place = tuple(slice(start, start + size) for start, size in zip(box.start, box.values.shape, strict=True))
            tolerance = 1e-3 * float(expected.abs().max()) + 1e-6 * float(norm)
            torch.testing.assert_close(box.values, expected[place], rtol=0, atol=tolerance, msg=f"{key} differs")


def on_rank(types):
    logging.disable(logging.WARNING)
    matching = 0
    for name, causal in types:
        try:
            fault = compare(name, causal)
        except Exception:
            fault = traceback.format_exc(limit=-3)
        matching += not fault
        if fault and sw.Mesh().rank < 2:
            print(f"{name}: {fault}", flush=True)
        torch.distributed.barrier()
    return matching


if __name__ == "__main__":
    types = [*((name, False) for name in zoo.OTHERS), *((name, True) for name in [*zoo.HYBRID, *zoo.CAUSAL])]
    types = [each for each in types if each[0] in sys.argv[1:] or not sys.argv[1:]]
    print(f"{min(sw.launch(on_rank, types, ranks=4, threads=1))} of {len(types)} match")
