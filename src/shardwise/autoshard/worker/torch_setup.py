"""torch's global settings, in a process that runs a model's own code for inference."""

import torch

from shardwise.distributed.rank_setup import RankSetup


def set_up_torch(setup: RankSetup) -> None:
    torch.set_num_threads(setup.placement.threads)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False  # float32 convolutions would be off by 1e-3
