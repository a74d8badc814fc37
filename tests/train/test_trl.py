"""TRL's trainers on real ranks against plain TRL in one process, with the replicas' batches joined."""

import contextlib
import functools
import io
import os
import signal
import sys
import traceback
import warnings
from typing import NamedTuple
from unittest import mock

import cloudpickle
import datasets
import peft
import pytest
import torch
import transformers
import trl
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import shardwise as sw
import shardwise.trl
from shardwise.global_tensor import batch_shard_in, fallback
from support import tokenizers
from support.models import assert_close, saved, tiny
from support.rounding import dequantized
from support.scenarios import refusal
from support.tiers import selected

pytestmark = pytest.mark.slow

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # ranks cannot import a test file

BATCH = 4
TEMPLATE = (
    "{% for m in messages %}[{{ m.role[0] }}]{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    "{{ eos_token }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}[a]{% endif %}"
)
SETTINGS = {
    "optim": "sgd",
    "learning_rate": 0.1,
    "max_steps": 3,
    "bf16": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "use_cpu": True,
}
ANIMALS = ["cat", "heron", "ox", "salamander", "wolf", "bee", "porcupine"]


def example(kind, index):
    animal, count = ANIMALS[index % 7], 2 + index * 5 % 11
    question = [{"role": "user", "content": f"Legs of {count} {animal}s?"}]
    good, bad = ([{"role": "assistant", "content": each}] for each in (f"{count} of the {animal}", "No" + "!" * count))
    return {
        "SFT": {"messages": question + good},
        "DPO": {"prompt": question, "chosen": good, "rejected": bad},
        "Reward": {"chosen": question + good, "rejected": question + bad},
        "KTO": {"prompt": question, "completion": bad if index % 3 else good, "label": index % 3 == 0},
    }[kind]


def dataset(kind, indices):
    return datasets.Dataset.from_list([example(kind, index) for index in indices])


class Case(NamedTuple):
    kind: str
    dp: int
    settings: dict = {}  # noqa: RUF012
    ours: dict = {}  # noqa: RUF012
    lora: dict | None = None
    model: str = "llama"
    form: str = "name"  # in which the model is given
    tolerance: float = 1e-4
    mixins: tuple = ()


class WithEntropyBonus:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs, fused_lm_head=True)
        return outputs.loss - outputs.entropy.square().mean()


LORA = {"r": 4, "lora_alpha": 32, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
PACKING = {"packing": True, "max_length": 64}
PADDING_FREE = {"padding_free": True, "max_length": None}
BF16 = {"bf16": True, "max_steps": 2}
CASES = {
    "sft": Case("SFT", 1, {"assistant_only_loss": True, "gradient_accumulation_steps": 2}),
    "sft packing": Case("SFT", 2, PACKING, {"zero": 1}, form="module"),
    "sft padding free": Case("SFT", 2, PADDING_FREE),
    "dpo": Case("DPO", 2),
    "dpo lora": Case("DPO", 1, lora=LORA),
    "sft lora dp": Case("SFT", 2, lora=LORA),
    "sft lora tp": Case("SFT", 1, lora=LORA, form="module"),
    "sft lora zero 3": Case("SFT", 2, {}, {"zero": 3}, lora=LORA),
    "sft dora with a head": Case("SFT", 1, lora=LORA | {"use_dora": True, "modules_to_save": ["lm_head"]}),
    "sft trained adapter": Case("SFT", 2, form="adapter"),
    "reward lora": Case("Reward", 1, lora=LORA | {"task_type": "SEQ_CLS"}, model="scorer"),
    "sft qlora": Case("SFT", 1, lora=LORA, form="quantized"),
    "dpo qlora": Case("DPO", 2, lora=LORA, form="quantized"),
    "sft lora resized": Case("SFT", 1, lora=LORA, model="tied", form="resized"),
    "sft local files": Case("SFT", 1, {"model_init_kwargs": {"local_files_only": True, "use_safetensors": True}}),
    "dpo after sft": Case("DPO", 1, {}, {"sequence_parallel": True}, form="trained"),
    "dpo after merged sft": Case("DPO", 1, lora=LORA, form="trained"),
    "sft tied": Case("SFT", 1, model="tied"),
    "sft zero 3": Case("SFT", 2, {"loss_type": "dft"}, {"zero": 3}),
    "sft on a mesh": Case("SFT", 1, PACKING, {"sequence_parallel": True}, form="split"),
    "sft packing padding free": Case("SFT", 2, PACKING | {"padding_free": True, "pad_to_multiple_of": 8}),
    "sft padding free experts": Case("SFT", 2, PADDING_FREE | {"router_aux_loss_coef": 0.5}, model="mixtral"),
    "sft padding free leaking": Case("SFT", 2, PADDING_FREE, model="bloom"),
    "sft wrapped": Case("SFT", 2, PACKING | {"packing_strategy": "wrapped"}),
    "sft bf16": Case("SFT", 1, BF16, tolerance=3e-2),
    "sft bf16 weights": Case("SFT", 2, BF16 | {"model_init_kwargs": {"dtype": "bfloat16"}}, lora=LORA, tolerance=5e-2),
    "sft eager": Case("SFT", 1, {"model_init_kwargs": {"attn_implementation": "eager", "rms_norm_eps": 0.1}}),
    "sft smoothing": Case("SFT", 2, {"label_smoothing_factor": 0.1}),
    "sft softcap": Case("SFT", 1, model="gemma2", mixins=(WithEntropyBonus,)),
    "sft scaled": Case("SFT", 1, model="granite"),
    "sft head with bias": Case("SFT", 1, model="phi"),
    "sft experts": Case("SFT", 2, {"router_aux_loss_coef": 0.5}, model="mixtral"),
    "sft hybrid": Case("SFT", 2, model="lfm2"),
    "sft as on gpus": Case("SFT", 2, {"assistant_only_loss": True}, form="compact"),
    "dpo tp": Case("DPO", 1, {"use_weighting": True, "loss_type": ["sigmoid", "sft"]}),
    "dpo reference": Case("DPO", 1, {"ld_alpha": 0.5}, form="with reference"),
    "dpo precomputed": Case("DPO", 2, {"precompute_ref_log_probs": True}, {"zero": 2}),
    "dpo precomputed lora": Case("DPO", 1, {"precompute_ref_log_probs": True}, lora=LORA),
    "dpo synced": Case("DPO", 1, {"sync_ref_model": True, "ref_model_sync_steps": 1}),
    "dpo synced zero 3": Case("DPO", 2, {"sync_ref_model": True, "ref_model_sync_steps": 1}, {"zero": 3}),
    "dpo lora dp": Case("DPO", 2, {"loss_type": ["aot"]}, {"zero": 2}, lora=LORA),
    "dpo trained adapter": Case("DPO", 1, form="adapter"),
    "dpo bf16": Case("DPO", 2, BF16 | {"learning_rate": 0.01}, tolerance=3e-2),
    "kto tp": Case("KTO", 1),
    "kto dp": Case("KTO", 2, {"precompute_ref_log_probs": True}),
    "reward tp": Case("Reward", 1, model="scorer"),
    "reward dp": Case("Reward", 2, {"center_rewards_coefficient": 0.1}, model="scorer"),
}
DEFAULT_CASES = r"^(sft|sft packing|sft padding free|dpo|dpo lora)$"


def make(library, case, root, folder, **settings):
    """`library` is `trl` or `shardwise.trl`."""
    is_ours, path = library is not trl, str(root / case.model)
    dp, keywords = (case.dp, {"dp": case.dp, **case.ours}) if is_ours else (1, {})
    sizes = dict.fromkeys(["per_device_train_batch_size", "per_device_eval_batch_size"], BATCH // dp)
    args = getattr(library, f"{case.kind}Config")(str(folder), **SETTINGS | sizes | case.settings | settings)
    kind, model = getattr(library, f"{case.kind}Trainer"), path
    if case.form == "split" and is_ours:
        kind, keywords = type("Trainer", (trl.SFTTrainer, sw.train.Trainer), {}), case.ours
        model = sw.load(path, mesh=sw.Mesh(dp=dp))
    elif case.form == "quantized" and is_ours:
        args.model_init_kwargs = {"quantize": "int4"}
    elif case.form == "quantized":
        model = str(root / "dequantized")
    elif case.form == "with reference":
        keywords["ref_model"] = AutoModelForCausalLM.from_pretrained(root / "other")
    elif case.form in ("module", "adapter", "resized"):
        model = AutoModelForCausalLM.from_pretrained(path)
    elif case.form == "trained":
        transformers.set_seed(0)
        (first := make(library, Case("SFT", 1, {}, case.ours, LORA), root, folder)).train()
        model = first.model.merge_and_unload() if case.lora else first.model
    if case.form == "resized":
        transformers.set_seed(0)
        model.resize_token_embeddings(model.config.vocab_size + 3)
    if case.form == "adapter":
        model = peft.PeftModel.from_pretrained(model, root / "adapter", is_trainable=True)
    return type("Trainer", (*case.mixins, kind), {})(
        model,
        args=args,
        train_dataset=dataset(case.kind, range(19)),
        eval_dataset=dataset(case.kind, range(20, 26)),
        peft_config=case.lora and peft.LoraConfig(**case.lora),
        **keywords,
    )


@contextlib.contextmanager
def quietly():
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        yield


def history_of(trainer):
    timings = ("runtime", "per_second", "preparation_time")
    return [{key: each[key] for key in each if not key.endswith(timings)} for each in trainer.state.log_history]


def run(library, case, root, folder):
    """The history, the operations that gathered a weight or the head's input, and whether replicas divided the work."""
    trainer, gather, gathered, divided = make(library, case, root, folder), fallback._gather, set(), []

    def noting(part, operation):
        if type(fallback.placement_of(part)) is fallback.WeightShard or operation.endswith(".apply"):
            gathered.add(operation)
        return gather(part, operation)

    # Where it has Triton, TRL picks out the trained tokens before its head.
    with mock.patch("trl.trainer.utils._use_triton", lambda _: case.form == "compact"):
        table = trainer.model.get_input_embeddings()
        watching = table.register_forward_pre_hook(lambda _, args: divided.append(bool(batch_shard_in(args))))
        with mock.patch.object(fallback, "_gather", noting), watching:
            trainer.train()
        trainer.evaluate()
    trainer.save_model()
    return history_of(trainer), gathered, any(divided)


def run_cases(names, root):
    results = {}
    for name in names:
        try:
            with quietly():
                results[name] = run(shardwise.trl, CASES[name], root, root / name)
        except Exception:
            results[name] = traceback.format_exc()
    return results


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, tokenizer = tmp_path_factory.mktemp("trl"), tokenizers.byte_level()
    tokenizer.chat_template, sizes = TEMPLATE, {"vocab_size": tokenizers.VOCABULARY, "max_position_embeddings": 512}
    models = {name: tiny(name, **sizes) for name in ("gemma2", "granite", "mixtral", "lfm2")}
    models |= {"llama": tiny(num_hidden_layers=1, **sizes), "other": tiny(seed=1, num_hidden_layers=1, **sizes)}
    models["dequantized"] = dequantized(models["llama"], "int4")
    models["tied"] = tiny(num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    config = transformers.PhiConfig(hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=4)
    config.update(sizes)
    models["phi"] = transformers.PhiForCausalLM(config)
    # Its packed sequences attend to each other.
    models["bloom"] = transformers.BloomForCausalLM(transformers.BloomConfig(hidden_size=32, n_layer=1, **sizes))
    for parameter in (*models["phi"].parameters(), *models["bloom"].parameters()):
        parameter.data.normal_(0, 0.3)
    for name, model in models.items():
        tokenizer.save_pretrained(saved(model, root / name))
    scorer = AutoModelForSequenceClassification.from_pretrained(root / "llama", num_labels=1)
    tokenizer.save_pretrained(saved(scorer, root / "scorer"))
    adapter = peft.LoraConfig(**LORA, init_lora_weights=False)
    saved(peft.get_peft_model(AutoModelForCausalLM.from_pretrained(root / "llama"), adapter), root / "adapter")
    return root


@pytest.fixture(scope="module")
def on_two_ranks(root, request):
    return sw.launch(run_cases, selected(request, test_results_are_those_of_plain_trl), root, ranks=2)


def weights_in(folder):
    """As transformers or PEFT opens them."""
    if not (folder / "adapter_config.json").exists():
        config = transformers.AutoConfig.from_pretrained(folder)
        return getattr(transformers, config.architectures[0]).from_pretrained(folder).state_dict()
    if any("embed_tokens" in key for key in load_file(folder / "adapter_model.safetensors")):
        return load_file(folder / "adapter_model.safetensors")
    is_scorer = peft.PeftConfig.from_pretrained(folder).task_type == "SEQ_CLS"
    kind = peft.AutoPeftModelForSequenceClassification if is_scorer else peft.AutoPeftModelForCausalLM
    return peft.get_peft_model_state_dict(kind.from_pretrained(folder))


def assert_same_history(actual, expected, tolerance):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        # Rounding decides these in bfloat16, and while the model still equals its reference.
        has_ties = abs(theirs.get("rewards/margins", 1)) < tolerance
        close = [key for key in theirs if (tolerance > 1e-2 and "accurac" in key) or (has_ties and "accuracies" in key)]
        assert ours | dict.fromkeys(close, 0) == pytest.approx(
            theirs | dict.fromkeys(close, 0), rel=tolerance, abs=tolerance
        )


@pytest.mark.sweep(DEFAULT_CASES)
@pytest.mark.parametrize("name", CASES)
def test_results_are_those_of_plain_trl(name, root, on_two_ranks, tmp_path):
    case = CASES[name]
    with quietly():
        expected, *_ = run(trl, case, root, tmp_path)
    for results in on_two_ranks:
        if isinstance(results[name], str):
            pytest.fail(results[name], pytrace=False)
        history, gathered, is_divided = results[name]
        assert is_divided == (case.dp > 1 and name not in ("sft padding free experts", "sft padding free leaking"))
        assert_same_history(history, expected, case.tolerance)
        assert not gathered or "synced" in name
    assert_close(weights_in(root / name), weights_in(tmp_path), case.tolerance)


class KillsAtStep3(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 3:
            os.kill(os.getpid(), signal.SIGKILL)


def train_with_checkpoints(name, root, folder, dies=False, resume=None):
    settings = {"optim": "adamw_torch_fused", "learning_rate": 1e-2, "save_strategy": "steps", "save_steps": 2}
    with quietly():
        trainer = make(shardwise.trl, CASES[name], root, folder, max_steps=7, **settings)
        if dies:
            trainer.add_callback(KillsAtStep3())
        trainer.train(resume)
        trainer.save_model()


def resume_and_repeat(name, root, folder):
    train_with_checkpoints(name, root, folder / "killed", resume=True)
    train_with_checkpoints(name, root, folder / "unbroken")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["sft", "sft packing", "sft lora dp", "dpo", "dpo lora", "dpo precomputed"])
def test_a_killed_run_resumes_to_the_same_weights(name, root, tmp_path):
    with pytest.raises(sw.RankFailed, match="SIGKILL"):
        sw.launch(train_with_checkpoints, name, root, tmp_path / "killed", True, ranks=2)
    assert [each.name for each in (tmp_path / "killed").glob("checkpoint-*")] == ["checkpoint-2"]
    midway = weights_in(tmp_path / "killed/checkpoint-2")
    sw.launch(resume_and_repeat, name, root, tmp_path, ranks=2)
    resumed = weights_in(tmp_path / "killed")
    assert_close(resumed, weights_in(tmp_path / "unbroken"), 0)
    assert not any(each.equal(midway[key]) for key, each in resumed.items())


def refusals(root, folder):
    mesh, path, rows = sw.Mesh(), str(root / "llama"), dataset("SFT", range(8))

    def sft(model=path, kind=shardwise.trl.SFTTrainer, settings=None, **keywords):
        return kind(model, trl.SFTConfig(str(folder), **SETTINGS | (settings or {})), train_dataset=rows, **keywords)

    def save_the_given_model():
        sft(model := AutoModelForCausalLM.from_pretrained(path))
        model.save_pretrained(folder)

    class Distilling(shardwise.trl.DistillationTrainer):
        pass

    attempts = {
        "GRPOTrainer cannot": lambda: shardwise.trl.GRPOTrainer(path, lambda **_: [0.0]),
        "DistillationTrainer cannot": lambda: Distilling(path),
        "List SFTTrainer before": lambda: type("Trainer", (sw.train.Trainer, trl.SFTTrainer), {}),
        "from shardwise.trl": lambda: sft(sw.load(path, mesh=mesh), trl.SFTTrainer).train(),
        "Use one mesh": lambda: sft(sw.load(path, mesh=mesh), dp=2),
        "either mesh": lambda: sft(mesh=mesh, tp=2),
        "2 ranks were started": lambda: sft(tp=3),
        "quantization_config": lambda: sft(quantization_config=transformers.FineGrainedFP8Config()),
        "'hiden_size'": lambda: sft(settings={"model_init_kwargs": {"hiden_size": 8}}),
        "clone_chat_template": lambda: sft(settings={"chat_template_path": path}),
        "activation_offloading": lambda: sft(settings={"activation_offloading": True}),
        "shardwise.train.save_pretrained": save_the_given_model,
        "subclass of transformers.Trainer": lambda: sw.train.on_mesh(trl.SFTConfig),
    }
    with quietly():
        return {name: refusal(attempt) for name, attempt in attempts.items()}


def test_every_rank_is_told_what_is_wrong(root, tmp_path):
    for messages in sw.launch(refusals, root, tmp_path, ranks=2):
        assert {name: message for name, message in messages.items() if name not in message} == {}


class WithoutPadding(transformers.Trainer):
    """Like many subclasses, it has arguments of its own, and a prediction_step that does not call transformers'."""

    def __init__(self, pad, *args, **keywords):
        super().__init__(*args, **keywords)
        self.pad = pad

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        ids = inputs["input_ids"]
        return model(ids, labels=ids.masked_fill(ids == self.pad, -100)).loss

    @torch.no_grad()
    def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
        return self.compute_loss(model, inputs), None, None


def train_a_subclass(kind, root, folder, rows, **ours):
    sizes = dict.fromkeys(["per_device_train_batch_size", "per_device_eval_batch_size"], rows)
    ids = torch.randint(9, (12, 10), generator=torch.Generator().manual_seed(0))
    data, model = [{"input_ids": each} for each in ids], AutoModelForCausalLM.from_pretrained(root / "llama")
    with quietly():
        trainer = kind(0, model, transformers.TrainingArguments(folder, **SETTINGS | sizes), None, data, data, **ours)
        trainer.train()
        trainer.evaluate()
    return history_of(trainer), model(ids).logits.detach()


@pytest.mark.exhaustive
@pytest.mark.parametrize("dp", [1, 2])
def test_any_subclass_trains_the_model_that_it_is_given(dp, root, tmp_path):
    def ours():
        return train_a_subclass(sw.train.on_mesh(WithoutPadding), root, str(tmp_path), BATCH // dp, dp=dp)

    expected_history, expected_logits = train_a_subclass(WithoutPadding, root, str(tmp_path), BATCH)
    for history, logits in sw.launch(ours, ranks=2):
        assert_same_history(history, expected_history, 1e-4)
        assert_close(logits, expected_logits)


REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def real_losses(library, kind, has_lora, folder, dp=1):
    args = getattr(library, f"{kind}Config")(
        str(folder),
        **{name: each for name, each in SETTINGS.items() if name not in ("optim", "learning_rate")} | {"max_steps": 20},
        per_device_train_batch_size=2 // dp,
        **{"learning_rate": 2e-4 if kind == "SFT" else 2e-5} if has_lora else {},
    )
    rows = [example(kind, index) for index in range(40)]
    for row in rows:  # or the template adds a long one
        row["messages" if kind == "SFT" else "prompt"].insert(0, {"role": "system", "content": "Count."})
    with quietly():
        trainer = getattr(library, f"{kind}Trainer")(
            REAL,
            args=args,
            train_dataset=datasets.Dataset.from_list(rows),
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM") if has_lora else None,
            **{} if library is trl else {"dp": dp},
        )
        trainer.train()
    return [each["loss"] for each in trainer.state.log_history[:20]]


@pytest.fixture(scope="module")
def plain_losses(tmp_path_factory):
    return functools.cache(lambda kind, has_lora: real_losses(trl, kind, has_lora, tmp_path_factory.mktemp("plain")))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("tp", "dp"), [(2, 1), (1, 2), (3, 1)])
@pytest.mark.parametrize("has_lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
@pytest.mark.long
def test_a_real_model_follows_plain_trl(kind, has_lora, tp, dp, plain_losses, tmp_path, record_property):
    expected = plain_losses(kind, has_lora)
    losses, *_ = sw.launch(real_losses, shardwise.trl, kind, has_lora, tmp_path, dp, ranks=tp * dp)
    record_property("largest difference", max(abs(a - b) for a, b in zip(losses, expected, strict=True)))
    assert expected[-1] < expected[0] - 0.01
    assert losses == pytest.approx(expected, abs=1e-4, rel=0)
