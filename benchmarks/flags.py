"""The command-line flags that the scripts have in common."""

import argparse
import os
from pathlib import Path

PEERS = Path(__file__).resolve().parents[1] / ".peers"
QUIET = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error", "PYTHONWARNINGS": "ignore"}


def parser_for(description, parts, pairs=9):
    """Each of `parts` is a flag that takes some of its choices, and by default all."""
    parser = argparse.ArgumentParser(description=description)
    for flag, choices in parts.items():
        parser.add_argument(f"--{flag}", nargs="+", choices=list(choices), default=list(choices))
    parser.add_argument("--pairs", type=int, default=pairs)
    return parser


def parse_with_workspace(parser):
    """For a script that writes models or runs peers. It also silences the libraries."""
    parser.add_argument("--peers", type=Path, default=PEERS)
    parser.add_argument("--workspace", type=Path, help="For the models. By default, in the peers' folder.")
    arguments = parser.parse_args()
    arguments.workspace = arguments.workspace or arguments.peers / "models"
    arguments.workspace.mkdir(parents=True, exist_ok=True)
    os.environ |= QUIET
    return arguments
