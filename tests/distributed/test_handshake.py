"""A gate on loopback, and what reaches the code behind it."""

import contextlib
import pickle
import queue
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from shardwise.distributed import handshake
from shardwise.distributed.channel import LOOPBACK, listen
from shardwise.distributed.handshake import Gate, new_key, prove

KEY = new_key()


@pytest.fixture
def gate():
    """A function that connects to it, and the connections that it has admitted."""
    listener, admitted = listen(LOOPBACK), queue.SimpleQueue()
    Gate(listener, KEY, admitted.put)
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(socket.create_connection(listener.getsockname(), 10)), admitted


def is_dropped(connection):
    """Once it has got the challenge, and nothing else."""
    try:
        return len(connection.makefile("rb").read()) == 32
    except ConnectionResetError:
        return True


def assert_only_a_member_gets_in(connect, admitted):
    prove(member := connect(), KEY)
    member.sendall(b"hello")
    with admitted.get(timeout=10) as connection:
        assert connection.recv(9) == b"hello"
    assert admitted.empty()


@pytest.mark.parametrize("sent", [b"", KEY, KEY * 2, b"GET / HTTP/1.1\r\n" * 9, pickle.dumps(bytes(99))], ids=len)
def test_stray_bytes_are_dropped(gate, sent):
    (stray := gate[0]()).sendall(sent)
    with contextlib.suppress(OSError):
        stray.shutdown(socket.SHUT_WR)
    assert is_dropped(stray)
    assert_only_a_member_gets_in(*gate)


def test_silent_strays_are_dropped_and_keep_nobody_out(gate, monkeypatch):
    monkeypatch.setattr(handshake, "_MOST_UNPROVEN", 4)
    monkeypatch.setattr(handshake, "_CROWDED_SECONDS", 0.1)
    strays = [gate[0]() for _ in range(9)]
    assert_only_a_member_gets_in(*gate)
    assert all(map(is_dropped, strays[:5]))
    monkeypatch.setattr(handshake, "_GREETING_SECONDS", 0)
    assert is_dropped(gate[0]())


def test_another_job_s_key_is_refused(gate):
    with pytest.raises(ConnectionError, match="did not accept"):
        prove(gate[0](), new_key())
    assert_only_a_member_gets_in(*gate)


def answer_of_a_member(challenge, address):
    """To a listener that lacks the key, which the member must notice."""
    ours, theirs = socket.socketpair()
    with ours, theirs, ThreadPoolExecutor() as threads:
        connection = SimpleNamespace(recv=theirs.recv, sendall=theirs.sendall, getpeername=lambda: address)
        proved = threads.submit(prove, connection, KEY)
        ours.sendall(challenge)
        answer = ours.recv(64, socket.MSG_WAITALL)
        ours.sendall(answer[32:])
        with pytest.raises(ConnectionError, match="does not belong to this job"):
            proved.result()
    return answer


def test_an_answer_holds_only_for_its_challenge_and_its_listener(gate):
    first, replayed, relayed = (gate[0]() for _ in range(3))
    replayed.sendall(answer := answer_of_a_member(first.recv(32), first.getpeername()))
    assert KEY not in answer and is_dropped(replayed)
    relayed.sendall(answer_of_a_member(relayed.recv(32), (LOOPBACK, 1)))
    assert relayed.recv(32) == b""
    first.sendall(answer)
    gate[1].get(timeout=10).close()


def test_the_key_alone_is_not_enough_once_a_secret_is_set(gate, monkeypatch):
    connection = gate[0]()
    answer = answer_of_a_member(connection.recv(32), connection.getpeername())
    monkeypatch.setenv(handshake.SECRET_VARIABLE, "known only to the hosts")
    connection.sendall(answer)
    assert connection.recv(32) == b""
    assert_only_a_member_gets_in(*gate)
