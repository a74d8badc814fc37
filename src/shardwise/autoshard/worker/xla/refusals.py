"""What a program cannot do."""

from shardwise.errors import ShardwiseError


def refusal(call: str, reason: str, advice: str = 'Use devices="cpu" or "cuda".') -> ShardwiseError:
    return ShardwiseError(f"{call} cannot run on XLA devices: {reason}. {advice}")
