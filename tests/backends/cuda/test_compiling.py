import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from shardwise.backends.cuda import kernels
from support.resources import MODELS

pytestmark = pytest.mark.slow

SHARED_MEMORY_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


def output_of(module, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment)


@pytest.mark.parametrize("capability", SHARED_MEMORY_KIB)
@pytest.mark.sweep("90")
def test_every_kernel_compiles_within_the_cards_shared_memory(capability):
    compiled = json.loads(output_of("support.compiling", capability))
    sources = "".join(path.read_text() for path in Path(kernels.__file__).parents[1].glob("*.py"))
    assert {name for name, _ in compiled} == set(re.findall(r"kernels\.(\w+)\[", sources))
    assert [each for each in compiled if each[1] > 1024 * SHARED_MEMORY_KIB[capability]] == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.long
def test_start_up_compiles_what_real_models_need_and_none_of_it_spills(model):
    compiled = [json.loads(line) for line in output_of("support.resources", 90, model).splitlines()]
    assert {"add_norm", "offer"} <= {each["kernel"] for each in compiled}
    assert [each for each in compiled if each["spilled_bytes"] or each["is_late"]] == []
    assert max(each["shared_bytes"] for each in compiled) <= 1024 * SHARED_MEMORY_KIB[90]
