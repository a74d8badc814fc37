"""Three clipped SGD steps give one process's losses, norms and weights."""

import itertools
from unittest import mock

import pytest
import torch

import shardwise as sw
from shardwise.distributed.collectives import cuda
from shardwise.distributed.collectives.nccl import Nccl
from shardwise.distributed.collectives.over_network import OverNetwork
from shardwise.distributed.mesh import rank_mesh
from shardwise.distributed.rank_context import rank_context
from support.fake_gpus import nccl_backend
from support.finetuning import FAMILIES, follows_one_process
from support.scenarios import Scenarios

pytestmark = pytest.mark.slow

MESHES = [(2, 1, 0), (3, 1, 0), *((tp, 2, zero) for tp in (1, 2) for zero in range(4))]
SAVERS = {"sequence_parallel": True, "activation_checkpointing": True}
SAMPLE = [
    *(("llama", *mesh, False) for mesh in MESHES),
    ("gpt2", 3, 1, 0, True),
    ("gpt2", 1, 2, 2, False),
    ("qwen3", 2, 1, 0, True),
    ("qwen3", 4, 1, 0, False),  # two ranks share each KV head
    ("mixtral", 2, 2, 3, True),
    ("mixtral", 1, 2, 1, False),
    ("bert", 2, 2, 2, True),
    ("bert", 1, 2, 0, False),
    ("vit", 3, 1, 0, True),
    ("vit", 1, 2, 3, False),
    ("t5", 2, 2, 1, True),
    ("t5", 1, 2, 3, False),
]
ALL = [(family, *mesh, saves) for family, mesh, saves in itertools.product(FAMILIES, MESHES, [False, True])]


def name_of(family, tp, dp, zero, saves):
    return f"{family}-tp{tp}-dp{dp}-zero{zero}" + "-with-fewer-activations" * saves


scenarios = Scenarios()
for family, tp, dp, zero, saves in SAMPLE + ALL:
    name = name_of(family, tp, dp, zero, saves)
    scenarios.add(tp * dp, name, follows_one_process, family, tp, dp, {"zero": zero, **(SAVERS if saves else {})})


@scenarios.on(4)
def over_links_as_under_torchrun(folder):
    with mock.patch.multiple(rank_context(), subgroups=OverNetwork(), groups={}):
        follows_one_process(folder, "llama", 2, 2, {"zero": 1, **SAVERS})


@scenarios.on(4)
def over_nccl_with_gloo_in_its_place(folder):
    links = mock.Mock(Nccl, device=torch.device("cpu"))
    with (
        mock.patch.object(cuda, "nccl_backend", nccl_backend),
        mock.patch.multiple(rank_context(), communicator=links, groups={}),
    ):
        follows_one_process(folder, "llama", 2, 2, SAVERS)
        assert type(rank_mesh(sw.Mesh(dp=2)).tp_group._nccl) is Nccl


test_on_ranks = scenarios.as_test(sweep="|".join(["^over", *(f"^{name_of(*each)}$" for each in SAMPLE[::3])]))
