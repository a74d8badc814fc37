"""What a program cannot do."""

from shardwise.errors import ShardwiseError

ELSEWHERE = 'Use devices="cpu" or "cuda".'


def refusal(call: str, reason: str, advice: str = ELSEWHERE) -> ShardwiseError:
    return ShardwiseError(f"{call} cannot run on XLA devices: {reason}. {advice}")
