"""DeepSpeed inference's interface: `import shardwise.compat.deepspeed as deepspeed`."""

from shardwise.compat.deepspeed.init_inference import init_inference
from shardwise.compat.deepspeed.launchers import init_distributed
from shardwise.compat.deepspeed.on_device import OnDevice

__all__ = ["OnDevice", "init_distributed", "init_inference"]
