"""Training a model with tensor, data and pipeline parallelism.

Load the model with `mesh=`, under `shardwise.launch` or torchrun. Then either write your own loop around `prepare`, or
use `Trainer` in place of transformers'. Every rank must make each of these calls.
"""

from typing import TYPE_CHECKING, Any

from shardwise.train.accumulation import forward_backward
from shardwise.train.checkpoints import load_checkpoint, save_checkpoint
from shardwise.train.clipping import clip_grad_norm
from shardwise.train.export import save_pretrained
from shardwise.train.lora import add_lora
from shardwise.train.prepare_model import prepare

if TYPE_CHECKING:
    from shardwise.train.trainer import Trainer, on_mesh

__all__ = [
    "Trainer",
    "add_lora",
    "clip_grad_norm",
    "forward_backward",
    "load_checkpoint",
    "on_mesh",
    "prepare",
    "save_checkpoint",
    "save_pretrained",
]


def __getattr__(name: str) -> Any:
    if name not in ("Trainer", "on_mesh"):
        raise AttributeError(f"module 'shardwise.train' has no attribute {name!r}")
    from shardwise.train.trainer import Trainer, on_mesh  # they need the train extra

    return Trainer if name == "Trainer" else on_mesh
