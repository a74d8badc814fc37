"""Showing what a run would do, without loading weights or touching the output folder."""

import itertools
import re
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import typer

from shardwise.cli.finetune.job import FinetuneJob, FinetuneRequest, plan_job
from shardwise.cli.finetune.memory import RankMemory, estimate_memory, tokens_in_a_pass
from shardwise.cli.finetune.output import OutputFolder
from shardwise.cli.finetune.token_file import Packed
from shardwise.config import Options
from shardwise.planning.sources import model_source
from shardwise.sharding.sizes import format_bytes

# These would move the cursor, or reorder a row, and so could pass for our marks.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def show_dry_run(request: FinetuneRequest) -> None:
    options = Options(**request.loading)
    with TemporaryDirectory(prefix="shardwise-") as folder:
        (output := OutputFolder(Path(folder))).tokens.parent.mkdir()
        job = plan_job(replace(request, output=output), datetime.now())
        source = model_source(request.model, options)
        _show_example(job, source.read_tokenizer(source.read_config(dict(options.config_overrides or {}))))
        _show_steps(job)
        _show_memory(job)


def _show_example(job: FinetuneJob, tokenizer: Any) -> None:
    sequences = list(job.tokens.read(job.schedule.split()[0][:1].tolist()))
    parts = ["chosen", "rejected"] if job.tokens.is_preference else [f"part {at + 1}" for at in range(len(sequences))]
    for part, sequence in zip(parts, sequences, strict=True):
        title = "The first example" + f", {part}" * (len(sequences) > 1)
        print(f"{title} ({len(sequence):,} tokens, {(sequence >= 0).sum():,} trained):")
        for is_trained, text in _spans(sequence, tokenizer):
            for row in re.findall(r"[^\n]*\n|[^\n]+", text):
                shown = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], row)
                typer.secho(f"  {'TRAINED' if is_trained else 'context'} | {shown}", fg="green" if is_trained else None)
        print()


def _spans(sequence: Packed, tokenizer: Any) -> list[tuple[bool, str]]:
    """Each is decoded with all that precedes it, since a token's text may depend on that."""
    ids, spans, end, shown = np.where(sequence < 0, ~sequence, sequence).tolist(), [], 0, 0
    for is_trained, run in itertools.groupby((sequence >= 0).tolist()):
        end += len(list(run))
        text = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
        if end < len(ids):
            text = text.rstrip("\N{REPLACEMENT CHARACTER}")  # a character whose last bytes are in the next span
        spans.append((is_trained, text[shown:]))
        shown = len(text)
    return spans


def _show_steps(job: FinetuneJob) -> None:
    request, schedule, hparams = job.request, job.schedule, job.request.hparams
    lines, lengths = schedule.split()[0], job.tokens.lengths()
    unit = "pair" if job.tokens.is_preference else "line"
    method = f"DPO with a beta of {hparams.beta:g}" if hparams.beta else "supervised"
    batch = _counted(hparams.batch_size, "row" if hparams.packing else unit)
    rows = {
        "Method": f"{method}, {f'LoRA of rank {hparams.lora_rank}' if hparams.lora else 'all weights'}",
        "Training": f"{_counted(len(lines), unit)}, {int(lengths[lines].sum()):,} tokens, "
        f"{int(lengths[lines].max()):,} in the longest",
        "Steps": f"{schedule.steps:,}, each of up to {batch}" + f" of {schedule.max_length:,} tokens" * hparams.packing,
        "Learning rate": f"{hparams.learning_rate:g}, {hparams.lr_scheduler}, "
        f"after {_counted(schedule.warmup_steps, 'step')} of warm-up",
        "Evaluation": "none",
    }
    if request.evaluates:
        count = _counted(schedule.held_out_count or job.eval_tokens.lines, unit)
        rows["Evaluation"] = f"{count}, every {_counted(schedule.eval_steps, 'step').removeprefix('1 ')}"
    print(*(f"{name + ':':<15}{text}" for name, text in rows.items()), "", sep="\n")


def _show_memory(job: FinetuneJob) -> None:
    tokens, execution = tokens_in_a_pass(job), job.request.execution
    by_rank = estimate_memory(job.request, tokens)
    print(f"Estimated peak memory, with {tokens:,} tokens in a forward pass:")
    rows = [["Rank", *map(str.capitalize, RankMemory._fields), "Total"]]
    rows += [[str(rank), *map(format_bytes, [*each, sum(each)])] for rank, each in enumerate(by_rank)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("".join(cell.rjust(width + 2) for cell, width in zip(row, widths, strict=True)))
    if execution.ranks > 1:
        print(f"The {execution.ranks} ranks need {format_bytes(sum(map(sum, by_rank)))} in all.")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
