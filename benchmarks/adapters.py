"""Measures eight requests that each have their own LoRA adapter, beside eight that have none."""

import json
from functools import partial

import models
import torch
from engines import Job, speed
from flags import parse_with_workspace, parser_for
from pairs import interleave, report
from safetensors import safe_open
from safetensors.torch import save_file

import shardwise as sw
from shardwise.frontend.calls import Stream
from shardwise.frontend.chat.reader import ChatOptions
from shardwise.frontend.llm import engine_of

WIDTHS = {"16": None, "8": "int8", "4": "int4"}
TARGETS = {"attention": ["q_proj", "k_proj", "v_proj", "o_proj"]}
TARGETS["all"] = [*TARGETS["attention"], "gate_proj", "up_proj", "down_proj"]
JOBS = {"batch": Job(8, 16, 24), "decode": Job(1, 16, 24), "prefill": Job(1, 512, 0)}
NAMES, RANK = [f"adapter-{index}" for index in range(8)], 16


def write_adapter(base, targets, folder):
    if folder.exists():
        return folder
    tensors = {}
    with safe_open(base / "model.safetensors", "pt") as file:
        for name in file.keys():  # noqa: SIM118
            if (module := name.removesuffix(".weight")).endswith(tuple(targets)):
                outputs, inputs = file.get_slice(name).get_shape()
                tensors[f"base_model.model.{module}.lora_A.weight"] = 0.01 * torch.randn(RANK, inputs)
                tensors[f"base_model.model.{module}.lora_B.weight"] = 0.01 * torch.randn(outputs, RANK)
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


def steps(llm, names, prompts, count):
    """One submission, as in generate. It yields after each step of the whole batch."""
    engine, options = engine_of(llm), {"max_tokens": count, "temperature": 0, "ignore_eos": True}
    work = engine.read_requests(prompts, None, options, ChatOptions(), True, names and names[: len(prompts)])
    return (piece for piece in Stream(engine.client, work, engine) if piece.prompt_index == len(prompts) - 1)


def compare(model, bits, targets, arguments):
    base, place = models.folder(model, arguments.workspace), arguments.workspace / f"{model}-{targets}"
    adapters = {name: write_adapter(base, TARGETS[targets], place / name) for name in NAMES}
    start = partial(sw.LLM, base, tp=arguments.tp, quantize=WIDTHS[bits])
    with start(adapters=adapters) as adapted, start() as plain:
        ways = {"chosen": (adapted, NAMES), "unused": (adapted, None), "none": (plain, None)}
        for job in arguments.jobs:
            measures = {name: partial(speed, partial(steps, *way), JOBS[job]) for name, way in ways.items()}
            interleave(measures, 1)
            samples = interleave(measures, arguments.pairs)
            for way in ("chosen", "unused"):
                report(f"{model}, {bits} bits, {targets}, {job}, {way}", samples[way], samples["none"], "tokens/s")


if __name__ == "__main__":
    parts = {"models": ["135M", "1B"], "bits": list(WIDTHS), "targets": list(TARGETS), "jobs": list(JOBS)}
    parser = parser_for(__doc__, parts)
    parser.add_argument("--tp", type=int, default=1)
    given = parse_with_workspace(parser)
    for name in given.models:
        for width in given.bits:
            for chosen in given.targets:
                compare(name, width, chosen, given)
