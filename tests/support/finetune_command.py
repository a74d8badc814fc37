"""Running `shardwise finetune` on a tiny model and seven lines."""

import json

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import shardwise as sw
from shardwise.cli.app import app
from support import tokenizers
from support.models import saved, tiny

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
TEXTS = ["One", "Two, and a little more", "Three 3", "A fourth, which is the longest of them all"]
CHATS = [["Hi", "Hello there"], ["1 + 1?", "2", "And 2 + 2?", "That is 4"], ["A long question this time", "No"]]


def messages_of(chat):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(chat)]


def write_inputs(folder):
    """A bfloat16 checkpoint that asks for dropout, and a data file."""
    model = tiny(vocab_size=tokenizers.VOCABULARY, bos_token_id=0, eos_token_id=1, attention_dropout=0.5)
    tokenizers.byte_level().save_pretrained(saved(model.bfloat16(), folder / "model"))
    lines = [{"text": text} for text in TEXTS] + [{"messages": messages_of(chat)} for chat in CHATS]
    (folder / "data.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder / "model", folder / "data.jsonl"


def examples():
    """The ids and labels of each line."""
    tokenizer = tokenizers.byte_level()
    lines = [[(text, True)] for text in TEXTS]
    for chat in CHATS:
        turns = [[(f"[user]{q}</s>[assistant]", False), (a, True)] for q, a in zip(chat[::2], chat[1::2], strict=True)]
        lines.append([piece for turn in turns for piece in turn])
    for pieces in lines:
        ids, labels = [0], [-100]
        for text, is_trained in pieces:
            new = tokenizer.encode(text, add_special_tokens=False) + [1] * is_trained
            ids, labels = ids + new, labels + (new if is_trained else [-100] * len(new))
        yield torch.tensor(ids), torch.tensor(labels)


def opened(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def arguments(inputs, output, *flags):
    return list(map(str, ["finetune", *inputs, "--output", output, *flags]))


def refusal(inputs, output, *flags):
    error = CliRunner().invoke(app, arguments(inputs, output, *flags)).exception
    assert isinstance(error, sw.ShardwiseError), error
    return str(error)


def finetune(inputs, output, *flags):
    return CliRunner().invoke(app, arguments(inputs, output, *flags), catch_exceptions=False)


def logged(output, name, group="train"):
    return [each.value for each in EventAccumulator(str(output / "logs")).Reload().Scalars(f"{group}/{name}")]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
