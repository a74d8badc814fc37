"""The routes by which GPUs can all-reduce, from the fastest to the surest, and NCCL's settings for each."""

import os
from typing import NamedTuple

DESCRIPTIONS = {
    "symmetric": "symmetric memory",
    "nccl": "NCCL",
    "nccl_without_peers": "NCCL without peer access",
    "host": "host memory",
}
_ON_LOOPBACK = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",  # it would listen on a fixed port
}


class Route(NamedTuple):
    way: str = "host"  # of DESCRIPTIONS
    shares_gpus: bool = False  # whether some GPU has several ranks

    def __str__(self) -> str:
        return DESCRIPTIONS[self.way]

    def fallback(self) -> "Route":
        if self.way == "symmetric":
            return self._replace(way="nccl")
        may_have_used_peers = self.way == "nccl" and not self.shares_gpus and os.environ.get("NCCL_P2P_DISABLE") != "1"
        return self._replace(way="nccl_without_peers" if may_have_used_peers else "host")

    def explain_fallback(self, instead: "Route", cause: object) -> str:
        shortcut = (
            "set NCCL_P2P_DISABLE=1" if instead.way == "nccl_without_peers" else f'give all_reduce="{instead.way}"'
        )
        return (
            f"All-reduce through {self} failed its check, so it goes through {instead}, which is slower. "
            f"To start that way, {shortcut}. The cause: {str(cause).splitlines()[0]}"
        )

    def configure_nccl(self, rank: int, on_one_host: bool) -> None:
        """NCCL reads its settings from the environment, once in each process."""
        for name, value in _ON_LOOPBACK.items() if on_one_host else ():
            os.environ.setdefault(name, value)
        if self.way == "nccl_without_peers":
            os.environ |= {"NCCL_P2P_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"}
        if self.shares_gpus:  # NCCL refuses two ranks on a GPU, unless it takes them for two hosts
            os.environ |= {"NCCL_HOSTID": f"shardwise-{rank}", "NCCL_NVLS_ENABLE": "0", "NCCL_MNNVL_ENABLE": "0"}
