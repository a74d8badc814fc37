"""sw.train.Trainer on real ranks against transformers' Trainer in one process, with the replicas' batches joined."""

import contextlib
import io
import json
import os
import shutil
import signal
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import cloudpickle
import numpy as np
import peft
import pytest
import torch
import transformers
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoModelForImageClassification, TrainerCallback, TrainingArguments

import shardwise as sw
from shardwise.train import trainer_files
from support import tokenizers, zoo
from support.models import assert_close, saved, tiny
from support.tiers import selected

pytestmark = pytest.mark.slow

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # ranks cannot import a test file

BATCH = 4
SETTINGS = {
    "optim": "sgd",
    "learning_rate": 0.1,
    "max_grad_norm": 0.5,
    "num_train_epochs": 2,
    "gradient_accumulation_steps": 2,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "use_cpu": True,
}


def texts(count, seed):
    generator = torch.Generator().manual_seed(seed)
    rows = [torch.randint(3, 101, (4 + index * 5 % 9,), generator=generator) for index in range(count)]
    # Every fifth row has nothing to learn from, so that some replica counts no tokens.
    return [
        {"input_ids": row, "labels": row if index % 5 != 3 else torch.full_like(row, -100)}
        for index, row in enumerate(rows)
    ]


def padded(rows):
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    ids = pad([row["input_ids"] for row in rows])
    labels = pad([row["labels"] for row in rows], padding_value=-100)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


def randomly_masked(rows):
    batch = padded(rows)
    return batch | {"labels": batch["labels"].masked_fill(torch.rand(batch["labels"].shape) < 0.3, -100)}


def images(count, seed):
    pixels = torch.randn(count, 3, 32, 32, generator=torch.Generator().manual_seed(seed))
    return [{"pixel_values": each, "label": index * 3 % 5} for index, each in enumerate(pixels)]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def metrics(prediction):
    scores = prediction.predictions
    by_position = scores.reshape(len(scores), -1)[:, 0] @ np.arange(len(scores))
    return {"rows": len(scores), "by_position": by_position, "labels": prediction.label_ids.sum()}


def squared_error(outputs, labels, num_items_in_batch):
    return ((outputs.logits - functional.one_hot(labels, 5)) ** 2).sum() / num_items_in_batch / 5


def contrastive(outputs, labels, num_items_in_batch):
    return functional.cross_entropy(outputs.logits @ outputs.logits.T.flip(0), torch.arange(len(labels)))


def noisy_sum(outputs, labels, num_items_in_batch):
    return functional.cross_entropy(outputs.logits + torch.randn_like(outputs.logits), labels, reduction="sum")


class WithOwnBackward:
    def training_step(self, model, inputs, num_items_in_batch=None):
        self.accelerator.backward(loss := model(**inputs).loss)
        return loss.detach()


class WithClassWeights:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = functional.cross_entropy(outputs.logits, inputs["labels"], torch.arange(1.0, 6) ** 3)
        return (loss, outputs) if return_outputs else loss


class WithMeanOverRows:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs, labels = model(**inputs), inputs["labels"][:, 1:]
        assert outputs.logits.dtype == torch.float32  # also with bf16=True
        losses = functional.cross_entropy(outputs.logits[:, :-1].mT, labels, reduction="none")
        loss = (losses.sum(1) / labels.ne(-100).sum(1).clamp(min=1)).mean()
        return (loss, outputs) if return_outputs else loss


class WithMeanOverLabels:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        return (outputs.loss, outputs) if return_outputs else outputs.loss


class WithNewOptimizers:
    def create_optimizer(self):
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)


def packed(rows):
    return transformers.DataCollatorWithFlattening()([{"input_ids": row["input_ids"].tolist()} for row in rows])


# 17 rows make four whole batches and one of a single row, which is also a step of its own.
TEXT = {"train_dataset": texts(17, 0), "eval_dataset": texts(9, 1), "data_collator": padded}
IMAGES = {"train_dataset": images(15, 0), "eval_dataset": images(7, 1)}
SAVING = {
    "save_strategy": "steps",
    "save_steps": 1,
    "optim": "adamw_torch_fused",
    "learning_rate": 1e-3,
    "adam_epsilon": 1e-4,
}


class Case(NamedTuple):
    model: str
    dp: int
    ours: dict
    settings: dict
    keywords: dict
    tolerance: float = 1e-5
    mixins: tuple = ()


CASES = {
    "accumulation": Case("llama", 2, {}, {"eval_strategy": "epoch", "include_num_input_tokens_seen": "all"}, TEXT),
    "adamw groups": Case(
        "llama", 2, {"zero": 1}, SAVING | {"weight_decay": 5.0, "lr_scheduler_type": "cosine", "warmup_steps": 2}, TEXT
    ),
    "checkpointing": Case(
        "llama",
        2,
        {"zero": 3, "sequence_parallel": True},
        {"gradient_checkpointing": True, "eval_on_start": True, "data_seed": 5, "max_grad_norm": 0},
        TEXT,
    ),
    "smoothing": Case("llama", 4, {"zero": 2}, {"label_smoothing_factor": 0.1, "num_train_epochs": 1}, TEXT),
    "random data": Case(
        "llama",
        2,
        {},
        {"train_sampling_strategy": "group_by_length", "seed": 7},
        TEXT | {"data_collator": randomly_masked},
    ),
    "stream": Case(
        "llama",
        2,
        {},
        {"max_steps": 4},
        TEXT | {"train_dataset": Stream(texts(14, 0)), "eval_dataset": Stream(texts(9, 1))},
    ),
    "bf16": Case("llama", 2, {"zero": 2}, {"bf16": True, "max_steps": 2}, TEXT, tolerance=3e-2),
    "lora": Case("lora", 2, {"zero": 3}, {"max_steps": 3}, TEXT),
    "new head": Case("vit", 2, {"zero": 3}, {}, IMAGES),
    "own loss": Case("vit", 2, {}, {"max_steps": 2}, IMAGES | {"compute_loss_func": squared_error}),
    "contrastive": Case("vit", 2, {}, {"max_steps": 2}, IMAGES | {"compute_loss_func": contrastive}),
    "noise": Case("vit", 2, {}, {"max_steps": 2}, IMAGES | {"compute_loss_func": noisy_sum}),
    "own backward": Case("vit", 2, {}, {"max_steps": 2}, IMAGES, mixins=(WithOwnBackward,)),
    "batch norm": Case("resnet", 2, {}, {"max_steps": 2}, IMAGES, tolerance=1e-4),
    "a batch with no labels": Case(  # its loss is NaN, and the step's other batch is still logged
        "llama",
        2,
        {},
        {"max_steps": 1, "train_sampling_strategy": "sequential"},
        TEXT | {"train_dataset": texts(BATCH, 0) + texts(4, 0)[3:] * BATCH},
        mixins=(WithMeanOverLabels,),
    ),
    "class weights": Case("vit", 2, {}, {"max_steps": 2}, IMAGES, mixins=(WithClassWeights,)),
    "mean over rows": Case(
        "llama", 2, {"zero": 2}, {"max_steps": 2, "eval_on_start": True}, TEXT, mixins=(WithMeanOverRows,)
    ),
    "own optimizer": Case("llama", 2, {"zero": 1}, {"max_steps": 2}, TEXT, mixins=(WithNewOptimizers,)),
    "packed": Case("llama", 1, {}, {"max_steps": 1}, TEXT | {"data_collator": packed, "eval_dataset": texts(6, 1)}),
    "best": Case(
        "llama",
        2,
        {"zero": 2},
        {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "save_total_limit": 2}
        | {"load_best_model_at_end": True, "metric_for_best_model": "nearness", "max_steps": 4},
        TEXT,
    ),
}


def arguments(folder, dp=1, **settings):
    sizes = dict.fromkeys(["per_device_train_batch_size", "per_device_eval_batch_size"], BATCH // dp)
    return TrainingArguments(str(folder), **SETTINGS | sizes | settings)


def results_of(trainer_class, model, case, folder, dp=1, resume=None, **ours):
    def compute_metrics(prediction):
        return metrics(prediction) | {"nearness": -abs(trainer.state.global_step - 2)}

    args = arguments(folder, dp, **case.settings)
    trainer_class = type("Trainer", (*case.mixins, trainer_class), {})
    trainer = trainer_class(model, args, compute_metrics=compute_metrics, **case.keywords, **ours)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        trainer.train(resume)
        trainer.evaluate()
    trainer.save_model()
    predicted = trainer.predict(case.keywords["eval_dataset"])
    timings = ("runtime", "per_second", "preparation_time")
    history = [{key: each[key] for key in each if not key.endswith(timings)} for each in trainer.state.log_history]
    return {
        "history": history,
        "predictions": predicted.predictions,
        "labels": predicted.label_ids,
        "best": Path(trainer.state.best_model_checkpoint or "").name,
        "is divided": isinstance(trainer.optimizer, ZeroRedundancyOptimizer),
        "lines": len(printed.getvalue().splitlines()),
    }


def load(kind, root, mesh):
    if kind in ("vit", "resnet"):
        return sw.load(root / kind, mesh=mesh, config_overrides={"num_labels": 5})
    model = sw.load(root / "llama", mesh=mesh)
    return sw.train.add_lora(model, r=4, lora_alpha=32) if kind == "lora" else model


def run_cases(names, root):
    meshes = {dp: sw.Mesh(dp=dp) for dp in (1, 2, 4)}
    results = {}
    for name in names:
        case = CASES[name]
        model = load(case.model, root, meshes[case.dp])
        if case.model != "llama" and not (root / f"{case.model} at the start").exists():
            sw.train.save_pretrained(model, root / f"{case.model} at the start")
        results[name] = results_of(sw.train.Trainer, model, case, root / name, case.dp, **case.ours)
    return results


def reload(kind, root, folder):
    if kind == "lora":
        base = AutoModelForCausalLM.from_pretrained(root / "llama")
        return peft.PeftModel.from_pretrained(base, folder, is_trainable=True)
    return (AutoModelForCausalLM if kind == "llama" else AutoModelForImageClassification).from_pretrained(folder)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("trainer")
    saved(tiny(num_hidden_layers=1), root / "llama")
    saved(tiny(num_hidden_layers=1, attention_dropout=0.2), root / "dropout")
    saved(zoo.build("vit", causal=False, num_hidden_layers=1), root / "vit")
    resnet = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    saved(zoo.rerandomised(transformers.ResNetForImageClassification(resnet)), root / "resnet")
    return root


@pytest.fixture(scope="module")
def on_four_ranks(root, request):
    names = {"adamw groups", "own optimizer", *selected(request, test_results_are_those_of_one_process)}
    return sw.launch(run_cases, sorted(names), root, ranks=4)


def assert_same_history(actual, expected, tolerance=1e-5):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours == pytest.approx(theirs, rel=tolerance, abs=tolerance, nan_ok=True)


def checkpoints_in(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep("accumulation|adamw|checkpointing|lora|contrastive|own optimizer|packed|best")
def test_results_are_those_of_one_process(name, root, on_four_ranks, tmp_path):
    case = CASES[name]
    model = reload(case.model, root, root / ("llama" if case.model == "llama" else f"{case.model} at the start"))
    expected = results_of(transformers.Trainer, model, case, tmp_path)
    for rank, results in enumerate(on_four_ranks):
        assert_same_history(results[name]["history"], expected["history"], case.tolerance)
        assert_close(results[name]["predictions"], expected["predictions"], case.tolerance)
        assert np.array_equal(results[name]["labels"], expected["labels"])
        assert results[name]["best"] == expected["best"] == ("checkpoint-2" if name == "best" else "")
        assert results[name]["lines"] == (0 if rank else expected["lines"])
    assert_close(reload(case.model, root, root / name).state_dict(), model.state_dict(), case.tolerance)
    assert checkpoints_in(root / name) == checkpoints_in(tmp_path)
    for checkpoint in checkpoints_in(tmp_path):
        ours, theirs = (reload(case.model, root, each / checkpoint).state_dict() for each in (root / name, tmp_path))
        assert_close(ours, theirs, case.tolerance)


def test_an_overridden_optimizer_is_divided(on_four_ranks):
    assert on_four_ranks[0]["own optimizer"]["is divided"]


def resume_on_another_mesh(root, folder):
    model, case = load("llama", root, sw.Mesh(dp=2)), CASES["adamw groups"]
    return results_of(sw.train.Trainer, model, case, folder, 2, root / "adamw groups/checkpoint-2", zero=3)


def with_dropout(root, folder, resume=None, dies=False):
    model = sw.load(root / "dropout", mesh=sw.Mesh(tp=2))
    if dies:  # when the weights and the optimizer of the fifth checkpoint are written, but not yet the Trainer's state
        write = transformers.TrainerState.save_to_json
        transformers.TrainerState.save_to_json = lambda state, path: (
            os.kill(os.getpid(), signal.SIGKILL) if state.global_step == 5 else write(state, path)
        )
    return results_of(sw.train.Trainer, model, Case("", 1, {}, SAVING, TEXT), folder, resume=resume)


class AsksOnOneRank(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_save = control.should_training_stop = args.process_index == 1


class AsksInOneLog(TrainerCallback):
    def on_log(self, args, state, control, **kwargs):
        control.should_training_stop = state.is_world_process_zero


def stop_in_a_log_and_save_an_adapter(root, folder):
    model = load("lora", root, sw.Mesh(tp=2))
    trainer = sw.train.Trainer(model, arguments(folder), callbacks=[AsksInOneLog()], **TEXT)
    steps = trainer.train().global_step
    with mock.patch.object(trainer_files, "warn") as warn:
        trainer.save_model()
    return steps, str(warn.call_args)


def stop_and_save_twice(root, folder):
    model = load("llama", root, sw.Mesh(tp=2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    trainer = sw.train.Trainer(
        model,
        arguments(folder, save_only_model=True),
        callbacks=[AsksOnOneRank()],
        optimizers=(optimizer, None),
        processing_class=tokenizers.byte_level(),
        **TEXT,
    )
    trainer.save_model()
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history[0]["learning_rate"], trainer.state.global_step


def refusals(root, folder):
    mesh = sw.Mesh(dp=2)
    model = load("llama", root, mesh)

    def make(settings=None, kind=sw.train.Trainer, model=model, **keywords):
        return kind(model, arguments(folder / "refused", 2, **settings or {}), **TEXT | keywords)

    def train_with_a_scheduler_from_before():
        trainer = make(model=load("llama", root, mesh), zero=1)
        trainer.lr_scheduler = transformers.get_constant_schedule(trainer.create_optimizer())
        trainer.train()

    def resume_with_other_batches():
        trainer = make(SAVING | {"per_device_train_batch_size": 4}, model=load("llama", root, mesh))
        before = trainer.model.lm_head.weight.detach().clone()
        try:
            trainer.train(root / "adamw groups/checkpoint-2")
        finally:
            assert trainer.model.lm_head.weight.equal(before)

    attempts = {
        "fp16=True": lambda: make({"fp16": True}),
        "optim='adafactor'": lambda: make({"optim": "adafactor"}),
        "neftune_noise_alpha=5": lambda: make({"neftune_noise_alpha": 5}),
        "ddp_bucket_cap_mb=0": lambda: make({"ddp_bucket_cap_mb": 0}),
        "split_batches=True": lambda: make({"accelerator_config": {"split_batches": True}}),
        "every_n_layers": lambda: make(
            {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"every_n_layers": 2}}
        ),
        "model_init": lambda: make(model=None, model_init=tiny),
        "optimizer_cls_and_kwargs": lambda: make(optimizers=(torch.optim.SGD(model.parameters()), None), zero=2),
        "zero must": lambda: make(zero=4),
        "Use 'zero'": lambda: make(zer=1),
        "mesh=": lambda: make(model=tiny()),
        "[9, 8] rows": lambda: make(train_dataset=texts(9 - mesh.rank, 0)).train(),
        "holds no checkpoint": lambda: make().train(True),
        "save_only_model": lambda: make().train(folder / "stopped/checkpoint-1"),
        "ignore_data_skip": resume_with_other_batches,
        "override of create_scheduler": train_with_a_scheduler_from_before,
        "numbers of rows": lambda: make(data_collator=lambda rows: padded(rows) | {"ends": torch.ones(9)}).evaluate(),
    }
    messages = dict.fromkeys(attempts, "")
    for name, attempt in attempts.items():
        try:
            attempt()
        except sw.ShardwiseError as error:
            messages[name] = str(error)
    return messages


def run_pair(root, folder):
    return {
        "another mesh": resume_on_another_mesh(root, folder / "another mesh"),
        "unbroken": with_dropout(root, folder / "unbroken"),
        "killed": with_dropout(root, folder / "killed", resume=True),
        "stopped": stop_and_save_twice(root, folder / "stopped"),
        "adapter": stop_in_a_log_and_save_an_adapter(root, folder / "adapter"),
        "refusals": refusals(root, folder),
    }


@pytest.fixture(scope="module")
def on_two_ranks(root, on_four_ranks):
    folder = root / "pair"
    with pytest.raises(sw.RankFailed, match="SIGKILL"):
        sw.launch(partial(with_dropout, dies=True), root, folder / "killed", ranks=2)
    shutil.copytree(folder / "killed", folder / "after the kill")
    (folder / "stopped").mkdir()
    for name in ("notes.txt", "model-00001-of-00002.safetensors", "adapter_config.json", "adapter_model.safetensors"):
        (folder / "stopped" / name).touch()
    shutil.copytree(root / "llama", folder / "adapter")
    return sw.launch(run_pair, root, folder, ranks=2)


def steps_of(results):
    """Without the summary, whose mean loss is that of the steps since the resumption."""
    return [entry for entry in results["history"] if "train_loss" not in entry]


def test_resuming_on_another_mesh(root, on_four_ranks, on_two_ranks):
    assert_same_history(steps_of(on_two_ranks[0]["another mesh"]), steps_of(on_four_ranks[0]["adamw groups"]))
    resumed, unbroken = (reload("llama", root, root / each) for each in ("pair/another mesh", "adamw groups"))
    assert_close(resumed.state_dict(), unbroken.state_dict(), 1e-5)


def test_a_run_killed_in_a_save_resumes_with_the_same_dropout(root, on_two_ranks):
    assert checkpoints_in(root / "pair/after the kill") == [f"checkpoint-{step}" for step in (1, 2, 3, 4)]
    np.testing.assert_equal(*(steps_of(on_two_ranks[0][each]) for each in ("killed", "unbroken")))  # NaN too
    resumed, unbroken = (root / "pair" / each for each in ("killed", "unbroken"))
    assert (resumed / "model.safetensors").read_bytes() == (unbroken / "model.safetensors").read_bytes()
    assert sorted(os.listdir(resumed)) == sorted(os.listdir(unbroken))  # noqa: PTH208


def test_all_ranks_do_what_a_callback_asks_on_one(root, on_two_ranks):
    assert [results["stopped"] for results in on_two_ranks] == [(0.25, 1)] * 2
    assert [results["adapter"][0] for results in on_two_ranks] == [1, 1]
    assert json.loads((root / "pair/stopped/checkpoint-1/trainer_state.json").read_text())["global_step"] == 1


def test_save_model_replaces_former_weights_and_nothing_else(root, on_two_ranks):
    folder = root / "pair/stopped"
    assert [path.name for path in folder.glob("*.safetensors")] == ["model.safetensors"]
    assert not (folder / "adapter_config.json").exists()
    assert (folder / "model.safetensors").read_bytes() == (folder / "checkpoint-1/model.safetensors").read_bytes()
    assert (folder / "notes.txt").exists()
    assert len(transformers.AutoTokenizer.from_pretrained(folder)) == len(tokenizers.byte_level())


def test_an_adapter_is_saved_beside_a_model_with_a_notice(root, on_two_ranks):
    assert "also holds a whole model" in on_two_ranks[0]["adapter"][1]
    assert (root / "pair/adapter/model.safetensors").exists()


def test_every_rank_is_told_what_is_wrong(on_two_ranks):
    for results in on_two_ranks:
        assert {name: message for name, message in results["refusals"].items() if name not in message} == {}
