"""The former name, until model_shard.py has the new one."""

from shardwise.engine.sampled_model import SampledModel

Runner = SampledModel
