"""Scripts in the manner of DeepSpeed's tutorials, with only the import changed, and the options of init_inference."""

import copy
import functools
import json
import logging
import os
import socket
import subprocess

import pytest
import torch
from transformers import AutoModelForCausalLM, pipeline
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaMLP

import shardwise as sw
import shardwise.compat.deepspeed as deepspeed
from shardwise.autoshard.modules.patches import patched_code
from shardwise.compat.deepspeed.checkpoint_list import read_checkpoint
from shardwise.compat.deepspeed.rebuild_check import is_of_optimized_family, obstacle_to_decoder
from support import zoo
from support.foreign import save_as_deepspeed
from support.forking.client import PYTHON
from support.models import PROMPT, SIZES, assert_close, greedy, logits_of, saved, tiny
from support.scenarios import Scenarios, refusal

pytestmark = pytest.mark.slow

IDS = torch.tensor([PROMPT])
POLICY = {LlamaDecoderLayer: ("self_attn.o_proj", "mlp.down_proj")}
LISTING = "ds_inference_config.json"
HEADER = """
import argparse, json, os, torch, transformers
import shardwise.compat.deepspeed as deepspeed
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

torch.set_num_threads(1)  # the ranks need the cores
parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, default=0)
parser.add_argument("--name")
parser.add_argument("--ranks", type=int, default=int(os.getenv("WORLD_SIZE", "1")))
args = parser.parse_args()
"""
PIPELINE = """
pipe = transformers.pipeline("text-generation", model=args.name, device="cpu")
pipe.model = deepspeed.init_inference(
    pipe.model,
    mp_size=args.ranks,
    dtype=torch.float,
    injection_policy={LlamaDecoderLayer: ("self_attn.o_proj", "mlp.down_proj")},
    replace_method="auto",
    save_mp_checkpoint_path="sharded",
)
output = pipe("DeepSpeed is", do_sample=False, max_new_tokens=12, return_tensors=True)
if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
    print(json.dumps(output[0]["generated_token_ids"]))
"""
RELOAD = """
deepspeed.init_distributed("nccl")
config = transformers.AutoConfig.from_pretrained(args.name)
with deepspeed.OnDevice(dtype=torch.float32, device="meta"):
    model = transformers.AutoModelForCausalLM.from_config(config)
engine = deepspeed.init_inference(
    model.eval(),
    tensor_parallel={"tp_size": args.ranks},
    dtype=torch.float32,
    checkpoint="sharded/ds_inference_config.json",
    replace_with_kernel_inject=True,
    max_tokens=4096,
)
model = engine.module
inputs = transformers.AutoTokenizer.from_pretrained(args.name)("DeepSpeed is", return_tensors="pt")
output = model.generate(**inputs, do_sample=False, max_new_tokens=12)
torch.distributed.barrier()
if torch.distributed.get_rank() == 0:
    print(json.dumps(output[0].tolist()))
"""
# Tearing down torch's and transformers' modules would take longer than the script.
QUICK_EXIT = "import atexit, sys; atexit._run_exitfuncs(); sys.stdout.flush(); os._exit(0)"


def run_script(script, folder, *arguments, processes=None):
    """With `processes`, as the `deepspeed` command would start it. Returns what the first prints."""
    command, places = [*PYTHON, "-c", HEADER + script + QUICK_EXIT], [([], {})]
    if processes:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "GLOO_SOCKET_IFNAME": "lo"}
        common |= {"WORLD_SIZE": processes, "LOCAL_SIZE": processes, "CROSS_RANK": 0, "CROSS_SIZE": 1}
        places = [([f"--local_rank={rank}"], common | {"RANK": rank, "LOCAL_RANK": rank}) for rank in range(processes)]
    started = [
        subprocess.Popen(
            [*command, *flags, *arguments],
            cwd=folder,
            env=os.environ | {name: str(value) for name, value in variables.items()},
            stdout=subprocess.PIPE,
        )
        for flags, variables in places
    ]
    try:
        printed = [each.communicate(timeout=120)[0] for each in started]
    finally:
        for each in started:
            each.kill()
    assert [each.returncode for each in started] == [0] * len(started)
    return json.loads(printed[0])


def on_meta(model):
    with deepspeed.OnDevice(dtype=torch.float16, device="meta"):
        return type(model)(copy.deepcopy(model.config))


def assert_answers_as(engine, model):
    assert_close(engine(IDS).logits[0], logits_of(model, PROMPT))
    generated = engine.generate(input_ids=IDS, attention_mask=torch.ones_like(IDS), max_new_tokens=4, do_sample=False)
    assert generated.tolist() == [PROMPT + greedy(model, PROMPT, 4)]


def is_fast(engine):
    return not hasattr(engine.module, "plan")


@pytest.mark.parametrize("launcher_saves", [True, False])
def test_a_pipeline_saves_and_a_meta_model_reloads_at_another_count(launcher_saves, text_folder, tmp_path):
    plain = pipeline("text-generation", model=str(text_folder), device="cpu")
    [expected] = plain("DeepSpeed is", do_sample=False, max_new_tokens=12, return_tensors=True)
    for script, has_launcher in [(PIPELINE, launcher_saves), (RELOAD, not launcher_saves)]:
        flags, processes = ([], 2) if has_launcher else (["--ranks=3"], None)
        printed = run_script(script, tmp_path, f"--name={text_folder}", *flags, processes=processes)
        assert printed == expected["generated_token_ids"]


def test_the_fast_decoder_takes_the_weights_in_memory(llama_folder, tmp_path, caplog):
    model = AutoModelForCausalLM.from_pretrained(llama_folder)
    model.model.layers[1].mlp.down_proj.weight.data.neg_()
    model.config.pad_token_id, model.generation_config.max_new_tokens = 0, 3
    options = {"tp": {"tp_size": 2, "tp_grain_size": 8}, "dtype": "fp32", "max_out_tokens": 30, "use_triton": False}
    (tmp_path / "options.json").write_text(json.dumps(options))
    with caplog.at_level(logging.WARNING, "shardwise"):
        engine = deepspeed.init_inference(model, tmp_path / "options.json", replace_method="auto", devices="cpu")
    assert caplog.messages == [
        "These options only tune DeepSpeed, and have no effect here: tp_grain_size, use_triton, replace_method."
    ]
    assert is_fast(engine)
    assert_answers_as(engine.eval().to("cpu").float(), model)
    assert engine.generate(IDS).shape[1] == len(PROMPT) + 3
    engine.generation_config = type(model.generation_config)(max_new_tokens=2)
    assert engine.generate(IDS).shape[1] == len(PROMPT) + 2
    assert "has 42 tokens, but max_tokens is 30" in refusal(engine.generate, IDS.repeat(1, 2))
    assert "30" in refusal(engine.generate, IDS, max_new_tokens=20)
    assert "cannot become torch.float16" in refusal(engine.half)
    engine.destroy()
    assert "closed" in refusal(engine, IDS)


@pytest.mark.parametrize("family", SIZES)
def test_every_fast_family_suits_the_decoder(family):
    model = tiny(family)
    assert is_of_optimized_family(model) and not list(patched_code(model))
    assert [obstacle_to_decoder(each) for each in (model, on_meta(model), copy.deepcopy(model).half())] == [None] * 3


def test_stacked_experts_in_the_default_dtype():
    model = tiny("mixtral")
    engine = deepspeed.init_inference(model)
    assert (is_fast(engine), engine.dtype, model.dtype) == (True, torch.float16, torch.float32)
    assert_close(engine(IDS).logits[0], logits_of(model, PROMPT), 2e-2)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda model: setattr(model.layers[0].self_attn, "scaling", 1.0), "self_attn.scaling"),
        (lambda model: setattr(model.layers[0].mlp, "act_fn", torch.nn.Tanh()), "mlp.act_fn"),
        (lambda model: setattr(model.norm, "forward", torch.tanh), "norm.forward"),
        (lambda model: model.norm.register_forward_hook(lambda *_: None), "hook"),
        (lambda model: model.rotary_emb.inv_freq.mul_(2), "inv_freq"),
        (lambda model: model.layers.pop(1), "layers.1"),
    ],
)
def test_a_changed_model_is_not_built_again(change, named, llama_folder):
    model = tiny()
    change(model.model)
    assert named in obstacle_to_decoder(model)
    checkpoint = {"checkpoints": [llama_folder / "model.safetensors"]}
    assert named in refusal(deepspeed.init_inference, model, checkpoint=checkpoint)


def wrapped(function):
    return functools.wraps(function)(lambda *arguments, **keywords: function(*arguments, **keywords))


@pytest.mark.parametrize(("owner", "name"), [(LlamaMLP, "forward"), (modeling_llama, "rotate_half")])
def test_patches_that_new_ranks_would_lack_are_refused(owner, name, llama, monkeypatch):
    monkeypatch.setattr(owner, name, wrapped(getattr(owner, name)))
    for kernels in (True, False):
        assert f"{name} has been replaced" in refusal(deepspeed.init_inference, llama, kernel_inject=kernels)


def test_patched_attention_and_constructors(monkeypatch):
    monkeypatch.setattr(modeling_llama, "LlamaMLP", type("Mine", (LlamaMLP,), {}))
    assert "LlamaMLP has been replaced" in obstacle_to_decoder(tiny())
    monkeypatch.setattr(LlamaMLP, "__init__", wrapped(LlamaMLP.__init__))
    model = tiny()
    assert "LlamaMLP.__init__ has been replaced" in obstacle_to_decoder(model)
    assert not list(patched_code(model))
    monkeypatch.setitem(
        ALL_ATTENTION_FUNCTIONS._global_mapping, "mine", wrapped(modeling_llama.eager_attention_forward)
    )
    model.set_attn_implementation("mine")
    assert "'mine' has been replaced" in refusal(deepspeed.init_inference, model)


def test_a_changed_model_keeps_its_code(caplog):
    model = tiny()
    model.model.layers[0].self_attn.scaling = 1.0
    assert_answers_as(deepspeed.init_inference(model, mp_size=2, dtype=torch.float, kernel_inject=True), model)
    assert "scaling is not as its config" in caplog.text
    assert "no effect here: replace_with_kernel_inject" in caplog.text


def test_a_policy_and_a_save_for_another_kind_of_model(tmp_path):
    model, inputs = zoo.build("t5", causal=False), {"input_ids": IDS % 50, "decoder_input_ids": IDS[:, :5] % 50}
    policy = {type(model.encoder.block[0]): ("SelfAttention.o", "EncDecAttention.o", "DenseReluDense.wo")}
    options = {"dtype": torch.float, "injection_policy": policy, "save_mp_checkpoint_path": tmp_path}
    first = deepspeed.init_inference(model, **options)
    second = deepspeed.init_inference(on_meta(model), config=str(tmp_path / LISTING), mp_size=2)
    assert len(second.module.ranks) == 2
    for engine in (first, second):
        assert_close(engine(**inputs).logits, model(**inputs).logits.detach())


def test_the_pieces_that_deepspeed_saved(llama, tmp_path):
    (tmp_path / "pieces").mkdir()
    (save_as_deepspeed(llama, tmp_path / "pieces") / "config.json").unlink()
    options = {"config": tmp_path / "pieces" / LISTING, "mp_size": 3, "injection_policy": POLICY}
    assert_answers_as(deepspeed.init_inference(on_meta(llama), **options), llama)


def test_listed_files_replace_the_weights_in_memory(llama, tmp_path):
    files = [path.name for path in saved(llama, tmp_path, max_shard_size="100kB").glob("*.safetensors")]
    options = {"checkpoint": {"type": "BLOOM", "checkpoints": files, "version": 1.0}, "base_dir": str(tmp_path)}
    engine = deepspeed.init_inference(tiny(seed=1), dtype=torch.float, replace_with_kernel_inject=False, **options)
    assert len(files) > 1
    assert_close(engine(IDS, labels=IDS).loss, llama(IDS, labels=IDS).loss.detach())
    files.pop()
    assert "The checkpoint lacks" in refusal(deepspeed.init_inference, tiny(seed=1), **options)


def test_a_list_with_the_name_of_a_save(llama_folder, tmp_path):
    def found(**listing):
        (tmp_path / LISTING).write_text(json.dumps(listing))
        return list(read_checkpoint(tmp_path / LISTING, None).files.values())

    weights = llama_folder / "model.safetensors"
    assert found(checkpoints=[str(weights)]) == [weights]
    assert found(checkpoints=[weights.name], base_dir=str(llama_folder)) == [weights]
    (tmp_path / weights.name).touch()  # as in a copy of a save
    assert found(checkpoints=[weights.name], base_dir=str(llama_folder)) == [tmp_path / weights.name]


def test_int8_saves_and_what_a_save_replaces(llama, tmp_path):
    folder, options = tmp_path / "save", {"dtype": torch.int8, "save_mp_checkpoint_path": tmp_path / "save"}
    deepspeed.init_inference(tiny(seed=1), **options)
    logits = deepspeed.init_inference(llama, **options)(IDS).logits
    assert_close(logits[0], logits_of(llama, PROMPT), 0.1)
    assert "quantization_config" in json.loads((folder / "config.json").read_text())
    assert_close(deepspeed.init_inference(on_meta(llama), config=folder / LISTING)(IDS).logits, logits, 0)
    assert "only copy" in refusal(deepspeed.init_inference, llama, checkpoint=folder, **options)
    (folder / "notes.txt").write_text("mine")
    assert "notes.txt" in refusal(deepspeed.init_inference, llama, **options)
    assert (folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"injection_policy": {LlamaDecoderLayer: ("self_attn.o_proj", "mlp.up_proj")}}, "'mlp.up_proj', but .*down_"),
        ({"injection_policy": {LlamaDecoderLayer: "o_proj"}}, "lacks model.layers.0.mlp.down_proj"),
        ({"injection_policy": {LlamaDecoderLayer: ("attention.wo",)}}, "no linear layer of LlamaDecoderLayer"),
        ({"injection_policy": {LlamaDecoderLayer: dict}}, "must give LlamaDecoderLayer names"),
        ({"injection_policy": {torch.nn.LSTM: ("o_proj",)}}, "is for LSTM"),
        ({"injection_policy": {"LlamaDecoderLayer": ("o_proj",)}}, "must be module classes"),
        ({"mp_sise": 2}, "Use 'mp_size'"),
        ({"tensor_parallel": {"size": 2}}, "Use 'tp_size'"),
        ({"tensor_parallel": 2}, "must be a dict"),
        ({"tensor_parallel": {"tp_size": 2}, "mp_size": 3}, "both 2 and 3"),
        ({"config": {"dtype": "half"}, "dtype": torch.float}, "both 'float16' and 'float32'"),
        ({"config": "absent.json"}, "absent.json cannot be read"),
        ({"config": {"checkpoints": ["a.pt"], "quant": {"bits": 4}}}, "quant=.* is not supported"),
        ({"mp_size": 0}, "at least 1, not 0"),
        ({"dtype": torch.float64}, "not torch.float64"),
        ({"devices": "gpu"}, "not 'gpu'"),
        ({"quant": {"weight": {"num_bits": 4}}}, "quant=.* is not supported"),
        ({"tp": {"mpu": object()}}, "mpu=.* is not supported"),
        ({"triangular_masking": False}, "keeps its own mask"),
        ({"checkpoint": {"type": "Megatron", "checkpoints": ["a.pt"]}}, "'Megatron'"),
        ({"checkpoint": {"type": "BLOOM", "checkpoints": []}}, "must list"),
        ({"checkpoint": {"type": "BLOOM", "checkpoints": ["absent.bin"]}}, "absent.bin, which is no file"),
    ],
)
def test_wrong_options(options, message, llama):
    with pytest.raises(ValueError, match=message):
        deepspeed.init_inference(llama, **options)


def test_on_device(llama, llama_folder):
    assert {(each.device.type, each.dtype) for each in on_meta(llama).parameters()} == {("meta", torch.float16)}
    assert "Give checkpoint" in refusal(deepspeed.init_inference, on_meta(llama))
    with deepspeed.OnDevice(dtype=torch.float16, enabled=False):
        assert torch.ones(1).dtype == torch.float32
    with deepspeed.OnDevice(dtype=torch.float32, device="meta"):
        model = AutoModelForCausalLM.from_pretrained(llama_folder)
    assert_close(logits_of(model, PROMPT), logits_of(llama, PROMPT))


SCENARIOS = Scenarios()
test_under_launch = SCENARIOS.as_test()


@SCENARIOS.on(2)
def the_launchers_ranks_hold_the_slices(_folder):
    model = tiny()
    engine = deepspeed.init_inference(model, mp_size=2, dtype=torch.float)
    assert engine.module.state_dict()["model.layers.0.mlp.up_proj.weight"].shape == (48, 64)
    engine.train()
    assert not engine.eval().module.training
    assert_answers_as(engine, model)


@pytest.mark.exhaustive
def test_a_family_that_xla_declines_keeps_its_forward_pass():
    model = tiny("ministral3")
    engine = deepspeed.init_inference(model, mp_size=1, dtype=torch.float, devices="xla")
    assert_close(engine(torch.tensor([PROMPT]), use_cache=False).logits[0], logits_of(tiny("ministral3"), PROMPT))
    engine.destroy()


@SCENARIOS.on(2)
def each_process_may_keep_a_model_of_its_own(folder):
    model = tiny(seed=sw.Mesh().rank)
    assert_answers_as(deepspeed.init_inference(model, dtype=torch.float, save_mp_checkpoint_path=folder), model)
    assert_close(AutoModelForCausalLM.from_pretrained(folder).state_dict(), tiny(seed=0).state_dict(), 0)


@SCENARIOS.on(2)
def what_a_launcher_rules_out(_folder):
    model, wrong = tiny(), {LlamaDecoderLayer: ("q_proj", "down_proj")}
    assert "started 2 processes" in refusal(deepspeed.init_inference, model, mp_size=3)
    assert "int8" in refusal(deepspeed.init_inference, model, mp_size=2, dtype=torch.int8)
    assert "XLA" in refusal(deepspeed.init_inference, model, mp_size=2, devices="xla")
    assert "is column-parallel" in refusal(deepspeed.init_inference, model, mp_size=2, injection_policy=wrong)


@SCENARIOS.on(2)
def the_saved_json_is_a_whole_config(folder):
    model = tiny("gpt_neox")
    deepspeed.init_inference(model, mp_size=2, dtype=torch.float, save_mp_checkpoint_path=folder)
    assert_answers_as(deepspeed.init_inference(on_meta(model), config=folder / LISTING), model)
