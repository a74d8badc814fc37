"""The examples in the README and the docs run as written."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

from support.forking.client import PYTHON, SHARDWISE

ROOT = Path(__file__).parent.parent
EXAMPLES = [
    pytest.param(language, code, id=f"{path.name}-{language}")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for language, code in re.findall(r"```(python|bash)\n(.*?)```", path.read_text(), re.DOTALL)
    if language == "python" or code.startswith("shardwise")
]


@pytest.mark.parametrize(("language", "code"), EXAMPLES)
def test_example(language, code, tmp_path):
    shell = ["bash", "-eo", "pipefail", "-c", f'shardwise() {{ {shlex.join(SHARDWISE)} "$@"; }}\n{code}']
    command = [*PYTHON, "-c", code] if language == "python" else shell
    assert subprocess.check_output(command, cwd=tmp_path, timeout=600).strip()
