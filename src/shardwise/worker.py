"""A rank's entry point: `python -m shardwise.worker ROLE ...`."""

import sys
from importlib import import_module

from shardwise.distributed.worker.process import RankProcess

_ROLES = {
    "generation": "engine.worker",
    "module": "autoshard.worker.calls",
    "module_generation": "autoshard.worker.generation",
    "tower": "autoshard.worker.tower",
    "xla_module": "autoshard.worker.xla.calls",
    "program": "spmd.worker",
}

role, *numbers, store_address, address = sys.argv[1:]
process = RankProcess(role, store_address, address, *map(int, numbers))
process.run(lambda process: import_module(f"shardwise.{_ROLES[role]}").serve(process))
