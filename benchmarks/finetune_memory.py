"""Compares the memory that `shardwise finetune --dry-run` estimates with the ranks' measured peaks.

python benchmarks/finetune_memory.py "" "--lora --tp 2" "--dp 2 --zero 3"
"""

import argparse
import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def peak_of_ranks(command: list[str]) -> float:
    """The highest resident size of any process that the command starts, in bytes."""
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(OSError):  # a process may end at any time
                for children in Path(f"/proc/{process.pid}/task").glob("*/children"):
                    for child in children.read_text().split():
                        found = re.findall(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{child}/status").read_text())
                        peak = max([peak, *(1024 * int(each) for each in found)])
            time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="+", help="Each is a string of flags.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    for flags in arguments.settings:
        with tempfile.TemporaryDirectory() as folder:
            data = Path(folder) / "data.jsonl"
            data.write_text((json.dumps({"text": "one" + " two" * 254}) + "\n") * 8)  # 256 tokens each
            command = [sys.executable, "-m", "shardwise", "finetune", arguments.model, str(data), *flags.split()]
            command += ["--batch-size", "4", "--output", f"{folder}/out"]
            estimate = subprocess.run([*command, "--dry-run"], capture_output=True, text=True, check=True).stdout
            print(f"With {flags or 'no flags'}: {estimate[estimate.index('Estimated') :]}", end="")
            print(f"Measured peak of the largest rank: {peak_of_ranks(command) / 1e9:.2f} GB\n", flush=True)


if __name__ == "__main__":
    main()
