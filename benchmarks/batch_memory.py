"""Peak memory of `shardwise generate --input` for 10,000 and 100,000 lines, from the start and resumed. Linux only."""

import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

CONFIG = {"model_type": "llama", "vocab_size": 128, "hidden_size": 32, "intermediate_size": 32}
CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 2}


def peaks(folder: Path) -> str:
    files = ["--input", str(folder / "in.jsonl"), "--output", str(folder / "out.jsonl")]
    flags = ["--random-weights", "--tp", "1", "--threads", "1", "--max-tokens", "2", "--kv-cache-tokens", "4096"]
    command = [sys.executable, "-m", "shardwise", "generate", str(folder), *files, *flags]
    megabytes: dict[str, float] = {}
    with subprocess.Popen(command) as run:
        while run.poll() is None:
            with suppress(OSError, IndexError):  # it has just ended
                ranks = [pid for path in Path(f"/proc/{run.pid}/task").glob("*/children") for pid in _words(path)]
                for name, pid in [("command", run.pid), *(("rank", pid) for pid in ranks)]:
                    peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]
                    megabytes[name] = int(peak) * 1024 / 1e6
            time.sleep(0.05)
    if run.returncode:
        sys.exit(run.returncode)
    return ", ".join(f"{name} {size:.1f} MB" for name, size in megabytes.items())


def _words(path: Path) -> list[str]:
    return path.read_text().split()


def measure(folder: Path, lines: int) -> None:
    (folder / "config.json").write_text(json.dumps(CONFIG))
    requests = ({"id": f"request-{index}", "prompt": list(str(index).encode())} for index in range(lines))
    (folder / "in.jsonl").write_text("".join(json.dumps(each) + "\n" for each in requests))
    print(f"{lines:,} lines: {peaks(folder)}", flush=True)
    output = folder / "out.jsonl"
    output.write_bytes(output.read_bytes()[: output.stat().st_size * 9 // 10])
    print(f"{lines:,} lines, resumed at nine tenths: {peaks(folder)}", flush=True)
    ids = [json.loads(line)["id"] for line in output.read_text().splitlines()]
    assert len(ids) == len(set(ids)) == lines


if __name__ == "__main__":
    for count in (10_000, 100_000):
        with tempfile.TemporaryDirectory() as name:
            measure(Path(name), count)
