"""Which GPUs PyTorch and Triton can use here, found without importing either."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

_DRIVER_SECONDS = 120


@dataclass(frozen=True)
class Gpu:
    device: str
    name: str
    capability: tuple[int, int] | None  # None unless it is NVIDIA's
    total: int
    free: int
    peers: tuple[str, ...] = ()  # the devices whose memory it can reach
    card: str = ""  # its model and its driver
    is_integrated: bool = False  # its memory is the host's

    def is_older_than(self, major: int, minor: int) -> bool:
        return self.capability is not None and self.capability < (major, minor)

    def __str__(self) -> str:
        generation = ", sm_{}{}".format(*self.capability) if self.capability else ""
        return f"{self.device} ({self.name}{generation})"


@dataclass(frozen=True)
class Survey:
    gpus: list[Gpu]
    obstacle: str = ""  # why there are none
    is_fault: bool = False  # whether there are GPUs that would work, but for the obstacle


def survey(measured: Iterable[str] | None = None) -> Survey:
    """NVIDIA's GPUs, with the free memory of those in `measured`, or by default of all."""
    if (built_for := torch_cuda_version()) is None:
        return Survey([], "this build of PyTorch has no CUDA")
    indices = ["all"] if measured is None else [device.partition(":")[2] for device in measured]
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("driver_query.py")), *indices]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=_DRIVER_SECONDS)
    except subprocess.TimeoutExpired:
        return Survey([], f"NVIDIA's driver gave no answer in {_DRIVER_SECONDS} seconds", is_fault=True)
    if answer.returncode:
        reason = (answer.stderr.strip().splitlines() or [f"status {answer.returncode}"])[-1]
        is_absent = any(sign in reason for sign in ("libcuda.so", "NO_DEVICE", "STUB_LIBRARY"))
        return Survey([], f"NVIDIA's driver offers none ({reason})", is_fault=not is_absent)
    report = json.loads(answer.stdout.splitlines()[-1])
    if (driver := report["version"] // 1000) < built_for[0]:
        return Survey([], f"PyTorch needs a driver for CUDA {built_for[0]}, and this one is for CUDA {driver}", True)
    gpus = [
        Gpu(
            f"cuda:{index}",
            each["name"],
            (each["major"], each["minor"]),
            each["total"],
            each["free"],
            tuple(f"cuda:{peer}" for peer in each["peers"]),
            each["card"],
            each["is_integrated"],
        )
        for index, each in enumerate(report["gpus"])
    ]
    is_recent = built_for >= (12, 8)  # PyTorch's wheels then have code for sm_75 and later, and otherwise up to sm_90
    if usable := [gpu for gpu in gpus if (not gpu.is_older_than(7, 5) if is_recent else gpu.is_older_than(10, 0))]:
        return Survey(usable)
    if gpus:
        wanted = "12.6" if is_recent else "12.8 or later"
        return Survey([], f"{gpus[0]} needs a build of PyTorch for CUDA {wanted}", is_fault=True)
    return Survey([], "NVIDIA's driver offers none")


def seen_by_torch(kind: str, indices: Iterable[int] | None = None) -> list[Gpu]:
    """For other makers' GPUs, and within a rank. It leaves this process with a context on each."""
    import torch

    module, gpus = torch.get_device_module(kind), []
    for index in range(module.device_count()) if indices is None else indices:
        capability = module.get_device_capability(index) if kind == "cuda" and torch.version.cuda else None
        free, total = module.mem_get_info(index)
        gpus.append(Gpu(f"{kind}:{index}", module.get_device_name(index), capability, total, free))
    return gpus


def torch_cuda_version() -> tuple[int, int] | None:
    spec = find_spec("torch")
    path = Path(spec.origin).with_name("version.py") if spec and spec.origin else None
    found = re.search(r"^cuda\b.*= *['\"](\d+)\.(\d+)", path.read_text(), re.MULTILINE) if path else None
    return (int(found[1]), int(found[2])) if found else None


def triton_obstacle() -> str | None:
    """What to do before Triton can run. It builds its launcher with a C compiler, at run time."""
    if find_spec("triton") is None:
        return "Triton is not installed. Install the version that your PyTorch asks for."
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler. Install gcc or clang, or name one in CC."
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # as Triton does, for Debian
    if not Path(sysconfig.get_paths(scheme)["include"], "Python.h").exists():
        return "Triton needs Python's headers. Install them, as with `apt install python3-dev`."
    return None
