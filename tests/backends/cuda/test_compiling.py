import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from shardwise.backends.cuda import kernels

pytestmark = pytest.mark.slow

SHARED_MEMORY_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 120: 99}


@pytest.mark.parametrize("capability", SHARED_MEMORY_KIB)
@pytest.mark.sweep("90")
def test_every_kernel_compiles_within_the_cards_shared_memory(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "support.compiling", str(capability)]
    compiled = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment))
    sources = "".join(path.read_text() for path in Path(kernels.__file__).parents[1].glob("*.py"))
    assert {name for name, _ in compiled} == set(re.findall(r"kernels\.(\w+)\[", sources))
    assert [each for each in compiled if each[1] > 1024 * SHARED_MEMORY_KIB[capability]] == []
