from shardwise.parts.channels import count_holders, indices_of, select, take, widen

__all__ = ["count_holders", "indices_of", "select", "take", "widen"]
