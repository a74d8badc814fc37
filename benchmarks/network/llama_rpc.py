"""llama.cpp with its RPC backend, in the peers' environment: a server, or a client that measures as engines.py does.

Usage: llama_rpc.py LIBRARY serve ADDRESS:PORT, or llama_rpc.py LIBRARY MODEL JSON_PLACEMENT ADDRESS:PORT...
"""

import ctypes
import json
import os
import socket
import sys
import time
from pathlib import Path

import llama_cpp

sys.path.append(str(Path(__file__).parents[1]))
from engines import THREADS, LlamaCpp, answer_jobs

ggml, rpc = ctypes.CDLL(Path(llama_cpp.__file__).with_name("lib") / "libggml.so"), ctypes.CDLL(sys.argv[1])
ggml.ggml_backend_dev_by_name.restype = rpc.ggml_backend_rpc_add_server.restype = ctypes.c_void_p


def wait_for(endpoint):
    address, port = endpoint.split(":")
    for _ in range(300):
        with socket.socket() as probe:
            if probe.connect_ex((address, int(port))) == 0:
                return
        time.sleep(0.1)
    sys.exit(f"No server listens at {endpoint}.")


if sys.argv[2] == "serve":
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    devices = (ctypes.c_void_p * 1)(ggml.ggml_backend_dev_by_name(b"CPU"))
    rpc.ggml_backend_rpc_start_server(sys.argv[3].encode(), None, ctypes.c_size_t(THREADS), ctypes.c_size_t(1), devices)
else:
    for endpoint in sys.argv[4:]:
        wait_for(endpoint)
        ggml.ggml_backend_register(ctypes.c_void_p(rpc.ggml_backend_rpc_add_server(endpoint.encode())))
    answer_jobs(LlamaCpp(sys.argv[2], flash_attn=True, **json.loads(sys.argv[3])))
