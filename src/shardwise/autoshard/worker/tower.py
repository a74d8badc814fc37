"""The process that runs a vision tower beside the decoder's ranks, an image at a time."""

from typing import NoReturn

import numpy as np
import torch

from shardwise.autoshard.modules.quiet import quiet_transformers
from shardwise.autoshard.modules.tower import encode_image, tower_skeleton
from shardwise.autoshard.worker.torch_setup import set_up_torch
from shardwise.checkpoint.wrapped import TowerSource
from shardwise.distributed.collectives.cuda import use_device
from shardwise.distributed.worker.groups import join
from shardwise.distributed.worker.process import RankProcess
from shardwise.errors import InvalidArgument
from shardwise.sharding.module_plan import ModulePlan
from shardwise.tensors.module_tree import list_weights


@quiet_transformers()
def serve(process: RankProcess) -> NoReturn:
    setup, _ = join(process)
    set_up_torch(setup)
    if setup.device != "cpu":
        use_device(setup.device)
    tower: TowerSource = process.inbox.get()
    skeleton = tower_skeleton(tower)
    whole = ModulePlan(type(skeleton.module).__name__, 1, list_weights(skeleton.module), {}, {})
    model = skeleton.fill(whole, 0, setup.device, lambda own, *_: own, process.count_read)
    while True:
        ids, inputs = process.inbox.get()
        try:
            features = encode_image(model, ids, inputs, setup.device)
            if not np.isfinite(features.vectors).all():
                raise ValueError(f"Its features hold NaN or infinity in {tower.dtype}.")
        except (ValueError, IndexError, TypeError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
                raise
            process.send(InvalidArgument(f"The model cannot run on these images: {type(error).__name__}: {error}"))
        else:
            process.send(features)
