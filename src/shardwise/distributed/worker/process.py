"""A rank's side of the pool: its inherited socket and mapping, and leaving when the caller does."""

import os
import queue
import select
import socket
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from shardwise.distributed.channel import Channel
from shardwise.distributed.links import Links
from shardwise.distributed.shared_state import SharedState
from shardwise.distributed.worker.out_of_memory import out_of_memory
from shardwise.errors import ShardwiseError


@dataclass(frozen=True)
class Raised:
    """A rank's last message: our own error as it is, or any other as a headline and a traceback."""

    error: ShardwiseError | str

    @classmethod
    def of(cls, error: BaseException) -> "Raised":
        if isinstance(error, ShardwiseError):
            return cls(error)
        headline = f"{type(error).__name__}: {error}".splitlines()[0]
        return cls(f"{headline}\n\n{''.join(traceback.format_exception(error))}")


class RankProcess:
    links: Links  # only on a cluster

    def __init__(
        self,
        role: str,
        rank: int,
        ranks: int,
        caller: int,
        store_port: int,
        channel: int,
        shared_file: int,
        rendezvous: int,
        exchange: int,
        inward: int,
        outward: int,
        listener: int,
    ) -> None:
        self._role, self.rank, self.ranks, self.exchange = role, rank, ranks, exchange
        self.shared_state, self.shared_file = SharedState(shared_file, ranks), shared_file
        self.heartbeat = self.shared_state.heartbeats[rank : rank + 1]
        self.store_port = store_port  # on loopback; 0 if this host has no store
        self.rendezvous = rendezvous  # the store's listening socket, or -1
        self.inward, self.outward = inward, outward  # sockets from the stage before and to the next, or -1
        self.inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._channel = Channel(socket.socket(fileno=channel))
        self.send = self._channel.send
        threading.Thread(target=self._listen, args=(caller,), daemon=True).start()
        self._listener = listener  # for the ranks of other hosts, or -1

    def count_read(self, parameters: int) -> None:
        self.shared_state.loaded[self.rank] += parameters

    def describe(self, error: BaseException) -> Raised:
        return Raised.of(out_of_memory(error, self.rank, self._role) or error)

    def run(self, job: Callable[["RankProcess"], object]) -> NoReturn:
        try:
            if self._listener >= 0:
                self.links = Links(socket.socket(fileno=self._listener), self.rank, self.inbox.get())
            job(self)
        except BaseException as error:
            self.send(self.describe(error))
        finally:
            os._exit(1)

    def _listen(self, caller: int) -> NoReturn:
        """Ends the process when the caller is gone, whatever the main thread is waiting for."""
        poller = select.poll()
        poller.register(self._channel, select.POLLIN)
        try:
            while os.getppid() == caller:  # a fork of the caller could keep its socket open
                if poller.poll(2000):
                    self.inbox.put(self._channel.receive())
        except EOFError:
            pass
        except BaseException as error:
            self.send(Raised.of(error))
        finally:
            os._exit(0)
