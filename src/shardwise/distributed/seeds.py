"""Starting all the ranks from the same random state, so that they shuffle their data alike."""

import random
import secrets

import numpy as np
import torch

from shardwise.distributed.collectives.process_group import ProcessGroup, gather, share_other_generators


def seed_alike(world: ProcessGroup) -> None:
    """Before any of the user's code has run."""
    seed = gather(world, secrets.randbits(32))[0]
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def share_unchosen_seed(world: ProcessGroup) -> None:
    """torch's own seed has 64 random bits, so a short one is the user's."""
    seed, state = gather(world, (torch.initial_seed(), torch.get_rng_state().numpy()))[0]
    if torch.initial_seed() >> 32:
        torch.manual_seed(seed)
        torch.set_rng_state(torch.from_numpy(state))


def share_other_seeds(world: ProcessGroup) -> None:
    """Python's and NumPy's generators don't show whether they were seeded, so torch's stands for the user's intent."""
    if len(set(gather(world, torch.initial_seed()))) == 1:
        share_other_generators(world)
