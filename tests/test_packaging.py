"""A built wheel runs outside the checkout, with or without a compiler."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support.models import SMOLLM

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("compiler", [pytest.param(True, marks=pytest.mark.exhaustive), False])
@pytest.mark.long
def test_the_command_from_a_wheel(compiler, tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    environment = os.environ | ({} if compiler else {"CXX": "false"})
    environment["SKBUILD_CMAKE_BUILD_TYPE"] = "None"  # unoptimized, which is quicker to build
    environment.pop("SHARDWISE_REQUIRE_NATIVE", None)
    subprocess.run(
        [*pip, "wheel", "--no-deps", Path(__file__).parent.parent], cwd=tmp_path, env=environment, check=True
    )
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    subprocess.run([*pip, "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl")], check=True)
    # Borrows the dependencies, but not the checkout's own install.
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    page = Path(__file__).parent.parent / "src/shardwise/server/page"
    assert all((packages / "shardwise/server/page" / each.relative_to(page)).exists() for each in page.rglob("*"))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    command = [
        python.with_name("shardwise"),
        "generate",
        SMOLLM,
        "The capital of France is",
        "--tp=2",
        "--max-tokens=2",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == " Paris.\n"
    assert ("native module was not built" in done.stderr) != compiler
