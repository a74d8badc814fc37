"""Fine-tunes a language model on a text file. Run it again, with any --tp and --dp, to resume from its checkpoint."""

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer

import shardwise as sw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("output", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--tp", type=int, default=2)
parser.add_argument("--dp", type=int, default=1)
parser.add_argument("--steps", type=int, default=20)
options = parser.parse_args()

MICRO_BATCHES, ROWS, LENGTH = 2, 4, 64
tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(options.text.read_text("utf-8-sig")).input_ids)


def micro_batches(step):
    starts = torch.randint(
        len(tokens) - LENGTH, (MICRO_BATCHES, ROWS, 1), generator=torch.Generator().manual_seed(step)
    )
    return [{"input_ids": ids, "labels": ids} for ids in tokens[starts + torch.arange(LENGTH)]]


def run():
    mesh = sw.Mesh(tp=options.tp, dp=options.dp)
    model = sw.load(options.model, mesh=mesh, dtype="float32").train()
    model, optimizer = sw.train.prepare(model, lambda parameters: torch.optim.AdamW(parameters, lr=1e-4), zero=2)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.2, total_iters=4)
    checkpoint = options.output / "checkpoint"
    done = sw.train.load_checkpoint(model, optimizer, checkpoint, scheduler=scheduler) if checkpoint.exists() else 0
    for step in range(done + 1, options.steps + 1):
        loss = sw.train.forward_backward(model, map(mesh.split_batch, micro_batches(step)))
        norm = sw.train.clip_grad_norm(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if mesh.rank == 0:
            print(f"step {step}: loss {loss:.4f}, gradient norm {norm:.4f}")
        if step % 10 == 0:
            sw.train.save_checkpoint(model, optimizer, checkpoint, scheduler=scheduler, data_position=step)
    sw.train.save_pretrained(model, options.output / "model")


sw.launch(run, ranks=options.tp * options.dp)
