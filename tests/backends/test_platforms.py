"""A backend is a folder and a line of the registry, and nothing else knows its name."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import shardwise as sw
from shardwise.backends.registry import PLATFORMS
from support.models import assert_matches
from support.processes import run_in_ranks
from support.toy_platform import ToyPlatform

REGISTER = """
import sys
if "shardwise.worker" in sys.orig_argv:
    from shardwise.backends.registry import PLATFORMS
    from support.toy_platform import ToyPlatform
    PLATFORMS["toy"] = ToyPlatform()
"""


def comparisons_in(source):
    """With a backend's name. "cpu" and "cuda" are also kinds of torch device, which any code may ask about."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and node.attr == "on_xla":
            yield ast.unparse(node)
        is_prefix = isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "startswith"
        if is_prefix or isinstance(node, ast.Compare | ast.Subscript | ast.MatchValue):
            text = ast.unparse(node)
            names = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)} & PLATFORMS.keys()
            is_of_a_backend = any(word in text for word in ("backend", "platform", "PLATFORMS"))
            if names - {"cpu", "cuda"} or (names and is_of_a_backend):
                yield text


@pytest.mark.parametrize(
    "code", ['setup.backend == "cuda"', 'backend in ("cpu", "cuda")', 'BYTES["reference"]', '"xla" in x', "a.on_xla"]
)
def test_the_search_finds_comparisons(code):
    assert len(list(comparisons_in(code))) == 1


def test_nothing_outside_the_backends_compares_their_names():
    root = Path(sw.__file__).parent
    paths = [path for path in root.rglob("*.py") if not path.is_relative_to(root / "backends")]
    assert len(paths) > 100
    assert not [f"{path.relative_to(root)}: {text}" for path in paths for text in comparisons_in(path.read_text())]


def test_the_platforms_import_no_framework():
    code = "import sys, shardwise.backends.registry; print({'torch', 'triton', 'jax'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.fixture
def toy_log(monkeypatch, tmp_path):
    monkeypatch.setitem(PLATFORMS, "toy", ToyPlatform(tmp_path / "steps"))
    run_in_ranks(monkeypatch, tmp_path, REGISTER)
    return tmp_path / "steps"


def test_a_registered_platform_runs_within_its_limits(toy_log, llama, llama_folder):
    with sw.LLM(llama_folder, backend="toy", tp=2) as llm:
        assert [rank.device for rank in llm.ranks] == ["toy", "toy"]
        assert_matches(llm, llama)
        llm.generate(list(range(20)), max_tokens=1)  # a prefill with no cached prefix
    for rank in range(2):
        assert max(map(int, Path(f"{toy_log}{rank}").read_text().split())) == 8


def test_a_registered_platform_refuses_in_its_own_words(toy_log, llama_folder):
    with pytest.raises(ValueError, match="pp cannot be used here: toys have one stage"):
        sw.LLM(llama_folder, devices="toy", pp=2)
    with pytest.raises(ValueError, match="Toys do not learn"):
        sw.launch(print, ranks=1, devices="toy")
    with pytest.raises(ValueError, match='backend="toy" cannot run on cpu'):
        sw.LLM(llama_folder, backend="toy", devices="cpu")
    with pytest.raises(ValueError, match=r"toy backend has no kernels for .*lut4"):
        sw.LLM(llama_folder, backend="toy", quantize="int4")
