"""load, parallelize, launch and torchrun on real GPUs."""

import subprocess
import sys

import pytest
import torch

import shardwise as sw
from shardwise.autoshard.handle.handle import client_of
from support.finetuning import follows_one_process
from support.models import PROMPT, assert_close, greedy, logits_of

pytestmark = [pytest.mark.slow, pytest.mark.gpu]
UNDER_TORCHRUN = """
import sys, torch, shardwise as sw
model = sw.load(sys.argv[1], mesh=(mesh := sw.Mesh()))
logits = model(torch.tensor([%s])).logits[0]
torch.save([str(logits.device), logits.detach().cpu()], f"{mesh.rank}.pt")
"""


def test_load(llama, llama_folder, devices, tmp_path):
    ids = torch.tensor([PROMPT])
    with sw.load(llama_folder, devices=devices) as model:
        print("Sums went through", client_of(model).session.setups[0].route)
        assert_close(model(ids).logits[0], logits_of(llama, PROMPT), 1e-3)
        assert model.generate(ids, max_new_tokens=8)[0, len(PROMPT) :].tolist() == greedy(llama, PROMPT, 8)
        samples = []
        for seed in (0, 0, 1):
            torch.manual_seed(seed)
            samples.append(model.generate(ids, max_new_tokens=20, do_sample=True).tolist())
        assert samples[0] == samples[1] != samples[2]
        model.save(tmp_path / "saved")
    assert_close(type(llama).from_pretrained(tmp_path / "saved").state_dict(), llama.state_dict(), 0)


def test_parallelize_a_module_that_is_on_a_gpu_with_int8():
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down, self.offset = torch.nn.Linear(64, 128), torch.nn.Linear(128, 8), torch.ones(8)

        def forward(self, x):
            return self.down(self.up(x).relu()) + self.offset

    torch.manual_seed(0)
    net, x = Net(), torch.randn(5, 64)
    expected = net(x).detach()
    # Symmetric memory refuses two ranks on a GPU, so this also falls back.
    options = {"devices": ["cuda:0", "cuda:0"], "quantize": "int8", "all_reduce": "symmetric"}
    with sw.parallelize(net.to("cuda:0"), example_inputs=x.to("cuda:0"), **options) as handle:
        assert_close(handle(x.to("cuda:0")), expected, 2e-2)


def test_launch_gives_the_gradients_of_one_process(llama, llama_folder):
    def run():
        model, ids = sw.load(llama_folder, mesh=sw.Mesh()), torch.tensor([PROMPT])
        model(ids, labels=ids).loss.backward()
        return model.device.type, model.model.norm.weight.grad, model.model.layers[0].input_layernorm.weight.grad

    norms = [llama.model.norm.weight, llama.model.layers[0].input_layernorm.weight]
    expected = torch.autograd.grad(llama(torch.tensor([PROMPT]), labels=torch.tensor([PROMPT])).loss, norms)
    for device, *gradients in sw.launch(run, ranks=2):
        assert device == "cuda"
        assert_close(gradients, list(expected), 1e-3)


def test_under_torchrun(llama, llama_folder, tmp_path):
    (tmp_path / "script.py").write_text(UNDER_TORCHRUN % PROMPT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    subprocess.run([*torchrun, *rendezvous, "script.py", llama_folder], cwd=tmp_path, check=True, timeout=180)
    for device, logits in (torch.load(tmp_path / f"{rank}.pt") for rank in range(2)):
        assert device.startswith("cuda")
        assert_close(logits, logits_of(llama, PROMPT), 1e-3)


@pytest.mark.parametrize(("dp", "options"), [(1, {"sequence_parallel": True}), (2, {"zero": 1}), (2, {"zero": 3})])
def test_fine_tuning(dp, options, tmp_path):
    sw.launch(follows_one_process, tmp_path / "out", "llama", 2 // dp, dp, options, ranks=2, devices=["cuda:0"] * 2)
