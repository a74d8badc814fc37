import re
from pathlib import Path

_GUIDE = (Path(__file__).parents[2] / "docs/guides/xla.md").read_text()


def assert_listed_operations(*texts):
    used = {name for text in texts for name in re.findall(r"(?<!#)\b(?:stablehlo|chlo)\.([a-z_0-9]+)\b(?!<| =)", text)}
    assert used - set(re.findall(r"`([a-z_0-9]+)`", _GUIDE.partition("## Operations")[2])) == set()
    assert texts and not any("?x" in text for text in texts)


def assert_listed_in(folder):
    assert_listed_operations(*(path.read_text() for path in folder.glob("*.mlir")))


def on_xla(tp, **buckets):
    """Options with one bucket of each kind, so that a tiny model compiles two programs and its samplers."""
    buckets = {"context": [64], "prompt": [16], "batch": [8]} | buckets
    return {"devices": "xla", "tp": tp, "buckets": buckets, "kv_cache_tokens": 256}
