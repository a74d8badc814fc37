"""Splitting many tiny checkpoints in one launch, and comparing each with transformers."""

import logging
import traceback
from dataclasses import dataclass

import torch
import transformers

import shardwise as sw
from support import zoo
from support.matching import assert_same_calls


@dataclass(frozen=True)
class Case:
    folder: object
    model_class: type
    inputs: dict
    new_tokens: int


@dataclass(frozen=True)
class Outcome:
    fraction: float = 0
    full_width: bool = False
    fault: str = ""


def save_case(model, folder, inputs):
    model.save_pretrained(folder)
    steps = {"max_new_tokens": 2, "do_sample": False}
    try:
        model.generate(
            **{name: value for name, value in inputs.items() if name not in ("decoder_input_ids", "labels")}, **steps
        )
    except Exception:  # it has no generate, or transformers cannot run that with these sizes
        return Case(folder, type(model), inputs, new_tokens=0)
    return Case(folder, type(model), inputs, new_tokens=16)


def save_type(model_type, causal, parent):
    kinds = "text" if causal else zoo.OTHERS[model_type][1]
    return save_case(zoo.build(model_type, causal), parent / f"{model_type}-{causal}", zoo.inputs_for(kinds))


def run_cases(cases, ranks):
    """By name. A fault on any rank counts."""
    by_rank = sw.launch(_on_rank, cases, ranks=ranks, threads=1)
    return {name: max((each[name] for each in by_rank), key=lambda outcome: outcome.fault) for name in cases}


def _on_rank(cases):
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    mesh = sw.Mesh()
    return {name: _outcome(case, mesh) for name, case in cases.items()}


def _outcome(case, mesh):
    try:
        whole = case.model_class.from_pretrained(case.folder, dtype=torch.float32, experts_implementation="eager")
        split = sw.load(case.folder, mesh=mesh)
        assert_same_calls(split, whole, case.inputs, case.new_tokens)
    except Exception:
        return Outcome(fault=traceback.format_exc(limit=-4))
    return Outcome(split.plan.sharded_fraction, "full width" in str(split.plan))
