"""Real Ray nodes and torchrun agents, in network namespaces."""

import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import torch

from support.cores import all_cores
from support.models import greedy, logits_of, saved, tiny
from support.network import hosts_on_a_switch, two_hosts
from support.on_cluster import PROMPTS, TIMEOUT
from support.processes import eventually

pytestmark = [pytest.mark.slow, pytest.mark.long]

BIN = Path(sys.executable).parent
ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parents[2]), "HF_HUB_OFFLINE": "1", "RAY_USAGE_STATS_ENABLED": "0"}
SECRET = secrets.token_hex()
LAYOUTS = {"experts": [0, 1], "by position": [0, 0, 1], "three stages": [0, 0, 1], "two by two": [0, 0, 1, 1]}
FETCH = """
import sys, urllib.request as web
request = web.Request(sys.argv[1], sys.argv[2].encode(), {"Content-Type": "application/json"})
print(web.build_opener(web.ProxyHandler({})).open(request).read().decode())
"""


def with_tied_experts(only=None):
    """One layer, whose router all but ties its two experts. `only` puts one of them in both places."""
    model = tiny("mixtral", num_hidden_layers=1, num_local_experts=2, num_experts_per_tok=1)
    mlp = model.model.layers[0].mlp
    router = mlp.gate.weight.data
    router[1] = router[0] * (1 + 2e-7 * torch.randn(64, generator=torch.Generator().manual_seed(0)))
    for weight in mlp.experts.parameters() if only is not None else ():
        weight.data[:] = weight.data[only].clone()
    return model


@pytest.fixture(scope="module", autouse=True)
def _all_cores():
    with all_cores():
        yield


@pytest.fixture(scope="module")
def model():
    return tiny("qwen3_moe", num_hidden_layers=3, num_key_value_heads=1, max_position_embeddings=60_000)


@pytest.fixture(scope="module")
def folders(model, tmp_path_factory):
    """The model, a copy in other files, and a fine-tune of one weight."""
    root = tmp_path_factory.mktemp("hosts")
    tuned = type(model).from_pretrained(saved(model, root / "model"))
    tuned.model.layers[1].self_attn.o_proj.weight.data[7, 3] += 1e-4
    saved(with_tied_experts(), root / "tied")
    shutil.copytree(root / "model", root / "unlike")
    return (
        root / "model",
        saved(model, root / "copy", max_shard_size="200KB"),
        root / "unlike",
        saved(tuned, root / "t"),
    )


def start(stack, command, **options):
    process = stack.enter_context(subprocess.Popen(command, env=os.environ | ENVIRONMENT, text=True, **options))
    stack.callback(process.kill)
    return process


def torchrun(hosts, index, *words):
    meeting = ["--master-addr", hosts[0].address, "--master-port", 29500, "--node-rank", index]
    return ["env", f"SHARDWISE_CLUSTER_SECRET={SECRET}", BIN / "torchrun", "--nnodes", len(hosts), *meeting, *words]


@pytest.fixture(scope="module")
def under_torchrun(folders, tmp_path_factory):
    (model, copy, unlike, tuned), results = folders, tmp_path_factory.mktemp("torchrun") / "seen.json"
    with two_hosts() as hosts, contextlib.ExitStack() as stack:
        agents = []
        for index, (own, mount) in enumerate([(model, None), (copy, (tuned, unlike))]):
            program = ["-m", "support.on_cluster", "torchrun", own, unlike, hosts[1].namespace, results]
            command = torchrun(hosts, index, "--nproc-per-node", 1 + index, *program)
            unlike_processor = ["env", "SHARDWISE_ISA=portable"] * index
            agents.append(start(stack, hosts[index].command(*unlike_processor, *command, mount=mount)))
        assert eventually(lambda: results.exists() or agents[0].poll() is not None, 300)
        # A torchrun whose program has succeeded waits for the other one, so only what they have started is counted.
        left = eventually(lambda: {*hosts[0].pids(), *hosts[1].pids()} <= {each.pid for each in agents}, 20)
        return json.loads(results.read_text()) | {"all left": left}


@contextlib.contextmanager
def ray_nodes(hosts, cpus, mount=None):
    """A function that runs a Python program on the first. `mount` is for the others."""
    # Ray's sockets need a short path. Its settings here keep it from asking a cloud for metadata.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        head = f"{hosts[0].address}:6379"

        def run(host, *words, mount=None, **variables):
            own = {"HOME": home, "RAY_TMPDIR": home} | variables
            subprocess.run(
                host.command(*words, mount=mount), env=os.environ | ENVIRONMENT | own, check=True, timeout=400
            )

        run(hosts[0], BIN / "ray", "get-auth-token", "--generate")
        sizes = [f"--num-cpus={cpus}", "--num-gpus=0", '--resources={"TPU": 0}', "--object-store-memory=80000000"]
        for index, host in enumerate(hosts):
            role = ["--address", head] if index else ["--head", "--port=6379", "--include-dashboard=false"]
            words = "start", *role, "--node-ip-address", host.address, *sizes
            run(host, BIN / "ray", *words, mount=mount if index else None)
        yield lambda *program: run(hosts[0], sys.executable, *program, RAY_ADDRESS=head)


@pytest.fixture(scope="module")
def under_ray(folders, tmp_path_factory):
    (model, copy, unlike, _), results = folders, tmp_path_factory.mktemp("ray") / "seen.json"
    with two_hosts() as hosts, ray_nodes(hosts, 2, mount=(copy, model)) as run:
        run("-m", "support.on_cluster", "ray", model, unlike, hosts[1].namespace, results)

        def ours(pid):
            with contextlib.suppress(psutil.Error):
                return any(word in " ".join(psutil.Process(pid).cmdline()) for word in ("shardwise.worker", "_Actor"))

        return json.loads(results.read_text()) | {"all left": eventually(lambda: not any(map(ours, hosts[0].pids())))}


@pytest.fixture(scope="module", params=["torchrun", pytest.param("ray", marks=pytest.mark.exhaustive)])
def seen(request):
    return request.getfixturevalue(f"under_{request.param}")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tokens_are_those_of_one_process(seen, model, layout):
    assert seen[layout]["tokens"] == [greedy(model, prompt, 12) for prompt in PROMPTS]
    hosts = seen[layout]["hosts"]
    assert [int(host != hosts[0]) for host in hosts] == LAYOUTS[layout]


def test_an_export_at_two_ranks_goes_on_at_three(seen, model):
    assert seen["imported"] == greedy(model, PROMPTS[-1], 12)


def test_hosts_that_round_differently_choose_the_same_experts(under_torchrun):
    logits = torch.tensor(under_torchrun["tied"])
    errors = torch.stack([(logits - logits_of(with_tied_experts(only), PROMPTS[-1])).abs().amax(1) for only in (0, 1)])
    assert errors.amin(0).max() < 1e-4
    assert set(errors.argmin(0).tolist()) == {0, 1}


def test_another_version_is_refused(seen):
    assert re.match(r"The host .*10.77.0.\d\) has torch 2\S+, and this program runs 0.1", seen["version"])


def test_a_cut_link_fails_in_time_and_leaves_no_process(seen):
    assert "(10.77.0.2) was lost" in seen["cut"]["error"]
    assert seen["cut"]["seconds"] < TIMEOUT
    assert seen["cut"]["ended"] and seen["all left"]


@pytest.mark.exhaustive
def test_a_killed_ray_node_fails_in_time(under_ray):
    assert "(10.77.0.2) was" in under_ray["killed"]["error"]
    assert under_ray["killed"]["seconds"] < TIMEOUT
    assert under_ray["killed"]["ended"]


@pytest.mark.exhaustive
def test_refusals_name_their_cause(under_torchrun, under_ray):
    assert "(10.77.0.2) differs from the one here, in its model.layers.1.self_attn.o_proj" in under_torchrun["unlike"]
    assert "too few ranks for the 2 hosts" in under_torchrun["too few"]
    assert "have 2 CPUs and 0 GPUs, 2 CPUs" in under_ray["too many"]


@pytest.mark.exhaustive
def test_a_server_under_torchrun_answers_and_ends_with_a_lost_host(folders, model):
    with two_hosts() as hosts, contextlib.ExitStack() as stack:
        serve = ["-m", "shardwise", "serve", folders[0], "--pp", 2, "--dp", 2, "--timeout", TIMEOUT]
        first, _ = (
            start(stack, host.command(*torchrun(hosts, index, *serve)), stdout=subprocess.PIPE, stderr=subprocess.PIPE)
            for index, host in enumerate(hosts)
        )
        url = first.stdout.readline().split()[-1] + "/v1/completions"
        body = json.dumps({"prompt": PROMPTS, "max_tokens": 3, "temperature": 0, "logprobs": 0})
        reply = json.loads(subprocess.check_output(hosts[0].command(sys.executable, "-c", FETCH, url, body)))
        assert [each["logprobs"]["tokens"] for each in reply["choices"]] == [
            [f"token_id:{token}" for token in greedy(model, prompt, 3)] for prompt in PROMPTS
        ]
        hosts[1].kill()
        assert hosts[0].falls_empty()
        errors = first.stderr.read()
        assert first.wait() and "Rank 2 on" in errors and "(10.77.0.2) cannot be reached" in errors


@pytest.mark.exhaustive
@pytest.mark.parametrize("count", [3, 4])
@pytest.mark.parametrize("cluster", ["torchrun", "ray"])
def test_more_hosts_give_the_same_tokens_and_a_frozen_one_is_named(cluster, count, folders, model, tmp_path):
    results = tmp_path / "seen.json"
    with hosts_on_a_switch(count) as hosts, contextlib.ExitStack() as stack:
        program = ["-m", "support.on_many_hosts", "generate", cluster, folders[0], count, hosts[-1].namespace, results]
        if cluster == "ray":
            stack.enter_context(ray_nodes(hosts, 1))(*program)
        else:
            first, *_ = [start(stack, each.command(*torchrun(hosts, at, *program))) for at, each in enumerate(hosts)]
            assert eventually(lambda: results.exists() or first.poll() is not None, 300)
    seen = json.loads(results.read_text())
    assert seen["tokens"] == [greedy(model, prompt, 12) for prompt in PROMPTS]
    assert len(set(seen["hosts"])) == count
    assert f"({hosts[-1].address}) is stuck" in seen["frozen"]["error"]
    assert seen["frozen"]["seconds"] < TIMEOUT + 6  # the caller gives a host a moment to end its ranks


@pytest.mark.exhaustive
def test_training_on_two_hosts_follows_one_process_and_names_a_cut_link(tmp_path):
    with two_hosts() as hosts, contextlib.ExitStack() as stack:
        program = ["--nproc-per-node", 2, "-m", "support.on_many_hosts", "train", tmp_path, hosts[1].namespace]
        first, _ = (
            start(stack, host.command("env", "GLOO_SOCKET_IFNAME=link0", *torchrun(hosts, index, *program)))
            for index, host in enumerate(hosts)
        )
        assert eventually(lambda: (tmp_path / "seen.json").exists() or first.poll() is not None, 400)
    error, seconds = json.loads((tmp_path / "seen.json").read_text())
    assert re.match("Rank [23] was lost to rank 0", error)
    assert seconds < 2 * TIMEOUT


@pytest.mark.exhaustive
def test_ray_is_never_started(folders, tmp_path):
    code = "import sys, shardwise; shardwise.LLM(sys.argv[1], cluster='ray')"
    with two_hosts() as (host, _):
        for variables in ({}, {"RAY_ADDRESS": "local"}):
            environment = os.environ | ENVIRONMENT | {"HOME": tmp_path, "RAY_TMPDIR": tmp_path} | variables
            done = subprocess.run(
                host.command(sys.executable, "-c", code, folders[0]), env=environment, capture_output=True
            )
            assert b"Start one with `ray start`" in done.stderr
            assert not host.pids()
