"""Bytes that are damaged between hosts give the right result or an error. The tests relay them by hand."""

import contextlib
import queue
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import shardwise as sw
from shardwise import native
from shardwise.distributed.channel import LOOPBACK, Channel, listen
from shardwise.distributed.collectives.multi_host import across_hosts
from shardwise.distributed.handshake import Gate, new_key, prove
from support.fuzzing import capped, damaged, seeds

HAS_MODULE = pytest.mark.skipif(not native.is_built(), reason="needs the native module")


def received(connection):
    with connection.makefile("rb") as file:
        return file.read()


@contextlib.contextmanager
def fed_with(data):
    """A socket that gives these bytes, and then ends. They fit its buffer."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(data)
        theirs.shutdown(socket.SHUT_WR)
        yield ours


@seeds(20)
def test_a_channel_gives_only_what_was_sent(seed):
    generator = random.Random(seed)
    messages = [None, generator.randbytes(300), {"ids": list(range(40))}, "goodbye"]
    ours, theirs = socket.socketpair()
    with ours, theirs:
        for message in messages:
            Channel(ours).send(message)
        Channel(ours).stop_sending()
        sound = received(theirs)
    for _ in range(500):
        (data, case), got = damaged(generator, sound), []
        with capped(case), fed_with(data) as connection:
            with pytest.raises(EOFError) as raised:
                while True:
                    got.append(Channel(connection).receive())
            assert got == messages[: len(got)]
            assert len(data) < len(sound) or "damaged" in str(raised.value) or got == messages


def open_group(rank, connection, is_native):
    links = SimpleNamespace(rank=rank, timeout=30, between=lambda *_: connection)
    style = native.module().WaitStyle(spin=False, futex=True) if is_native else None
    return across_hosts(links, "test", [0, 1], None, np.zeros(1, np.uint64), style)


def collectives(group, rank, size):
    group.all_reduce(values := np.random.default_rng(rank).standard_normal(size, np.float32))
    yield values.tobytes()
    yield group.all_gather(bytes([rank + 1]) * size)
    yield group.broadcast(b"from %d" % rank)
    yield group.all_gather(b"")


def recorded(size, is_native):
    """What rank 0 sends to rank 1, and the results that those get from it."""
    (first, near), (second, far), said = socket.socketpair(), socket.socketpair(), [[], []]

    def relay(source, target, kept):
        while data := source.recv(1 << 16):
            kept.append(data)
            target.sendall(data)

    def run(rank, connection):
        with connection:
            return list(collectives(open_group(rank, connection, is_native), rank, size))

    with near, far, ThreadPoolExecutor(4) as threads:
        threads.map(relay, (near, far), (far, near), said)
        results = list(threads.map(run, (0, 1), (first, second)))
        threads.shutdown()
    assert results[0] == results[1]
    return b"".join(said[0]), results[1]


@seeds(20)
@pytest.mark.parametrize("is_native", [pytest.param(True, marks=HAS_MODULE), False])
def test_a_network_group_gives_the_right_result_or_names_the_rank(is_native, seed):
    generator, size = random.Random(seed), 19 + 37 * seed
    sound, wanted = recorded(size, is_native)
    for _ in range(300):
        (data, case), got = damaged(generator, sound), []
        with capped(case), fed_with(data) as connection:
            try:
                got.extend(collectives(open_group(1, connection, is_native), 1, size))
            except sw.RankFailed as error:
                assert str(error).startswith("Rank 0 was lost to rank 1")
                assert len(data) < len(sound) or "damaged" in str(error)
            assert got == wanted[: len(got)]


@seeds(5)
def test_a_damaged_handshake_admits_nobody_and_leaves_the_gate_open(seed):
    generator, key, listener, admitted = random.Random(seed), new_key(), listen(LOOPBACK), queue.SimpleQueue()
    Gate(listener, key, admitted.put)
    for index in range(60):
        step = ("challenge", "answer", "proof")[index % 3]
        with capped(f"the {step} of attempt {index}"), socket.create_connection(listener.getsockname()) as connection:
            with pytest.raises(OSError):
                prove(Garbling(connection, generator, step), key)
            if step == "proof":  # only the end that connected could notice
                admitted.get().close()
            assert admitted.empty()
    with socket.create_connection(listener.getsockname(), 10) as connection:
        prove(connection, key)
        admitted.get(timeout=10).close()


class Garbling:
    """A connection that damages one step of the handshake. What is cut ends its direction."""

    def __init__(self, connection, generator, step):
        self._connection, self._generator, self._step = connection, generator, step
        self._to_read, self.getpeername = ["challenge", "proof"], connection.getpeername

    def _passed(self, step, sound):
        data = sound
        while step == self._step and data.startswith(sound):
            data = damaged(self._generator, sound)[0][: len(sound)]
        return data

    def sendall(self, data):
        self._connection.sendall(self._passed("answer", data))
        self._connection.shutdown(socket.SHUT_WR)

    def recv(self, size):
        if size < 32 or not (data := self._connection.recv(size, socket.MSG_WAITALL)):
            return b""
        return self._passed(self._to_read.pop(0), data)
