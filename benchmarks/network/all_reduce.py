"""A rank on one of two hosts. The first prints microseconds for each call, as JSON.

Usage: all_reduce.py EXCHANGE_LIBRARY BYTES PAIRS FIRST_ADDRESS RANK
"""

import ctypes
import json
import socket
import sys
import time

import numpy as np

from shardwise import native

PORT, TIMEOUT = 29500, 60
library, address = ctypes.CDLL(sys.argv[1]), sys.argv[4]
size, pairs, rank = (int(sys.argv[index]) for index in (2, 3, 5))
listener = socket.create_server((address, PORT)) if rank == 0 else None


def connect():
    made = listener.accept()[0] if listener else socket.socket()
    while not listener and made.connect_ex((address, PORT)):
        time.sleep(0.1)
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return made


connection, link, module = connect(), connect(), native.module()
hosts, style = (
    [(each, -1 if each == rank else link.fileno()) for each in (0, 1)],
    module.WaitStyle(spin=True, futex=True),
)
group = module.NetworkGroup(None, rank, hosts, np.zeros(1, np.uint64), style, native.instruction_set(), TIMEOUT)
values = np.ones(size // 4, np.float32)
group.all_reduce(values)
assert (values == 2).all()
values.fill(0)


def exchange(size, calls):
    assert library.exchange(connection.fileno(), ctypes.c_long(size), calls) == 0


def all_reduce(size, calls):
    for _ in range(calls):
        group.all_reduce(values)


def microseconds(run, size):
    calls = max(2, min(300, (8 << 20) // size))
    run(size, 1)  # so that both start together
    start = time.perf_counter()
    run(size, calls)
    return (time.perf_counter() - start) / calls * 1e6


cases = {"one byte": (exchange, 1), "4 MB": (exchange, 4_000_000), "bare": (exchange, size), "ours": (all_reduce, size)}
rounds = [{name: microseconds(*case) for name, case in cases.items()} for _ in range(pairs)]
if rank == 0:
    print(json.dumps({name: [each[name] for each in rounds] for name in cases}), flush=True)
