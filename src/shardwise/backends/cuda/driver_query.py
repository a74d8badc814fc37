"""A program that prints what NVIDIA's driver says of the visible GPUs, as JSON. It needs only the standard library.

It runs in a process of its own, since a process that has used CUDA keeps memory on the GPUs and cannot fork.
Its arguments are the indices of the GPUs whose free memory is wanted, or "all".
"""

import ctypes
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

_INTEGRATED, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 18, 75, 76  # of CUdevice_attribute


class _Driver:
    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self.call("cuInit", 0)

    def call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            text = c_char_p()
            self._library.cuGetErrorName(status, byref(text))
            raise OSError(f"{name} gives {text.value.decode() if text.value else status}")

    def integer(self, name: str, *arguments: Any) -> int:
        self.call(name, byref(value := c_int()), *arguments)
        return value.value

    def name(self, device: int) -> str:
        self.call("cuDeviceGetName", name := ctypes.create_string_buffer(256), len(name), device)
        return name.value.decode()

    def card(self, device: int) -> str:
        """Its model and its driver, whose release shows only in the name of its file."""
        files = re.findall(r"/\S*/libcuda\.so\S*", Path("/proc/self/maps").read_text())
        return " ".join([self.name(device), str(self.integer("cuDriverGetVersion")), *sorted(set(files))])

    def describe(self, index: int, count: int, measure: bool) -> dict[str, Any]:
        device, total = self.integer("cuDeviceGet", index), c_size_t()
        self.call("cuDeviceTotalMem_v2", byref(total), device)
        others = {other: self.integer("cuDeviceGet", other) for other in range(count) if other != index}
        return {
            "name": self.name(device),
            "card": self.card(device),
            "is_integrated": bool(self.integer("cuDeviceGetAttribute", _INTEGRATED, device)),
            "major": self.integer("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device),
            "minor": self.integer("cuDeviceGetAttribute", _CAPABILITY_MINOR, device),
            "total": total.value,
            "free": self._free_bytes(device) if measure else 0,
            "peers": [at for at, other in others.items() if self.integer("cuDeviceCanAccessPeer", device, other)],
        }

    def _free_bytes(self, device: int) -> int:
        """As a rank will find it: after its context has taken its part."""
        context, free, total = c_void_p(), c_size_t(), c_size_t()
        try:
            self.call("cuDevicePrimaryCtxRetain", byref(context), device)
        except OSError:  # the GPU is full, or another process has it exclusively
            return 0
        self.call("cuCtxSetCurrent", context)
        self.call("cuMemGetInfo_v2", byref(free), byref(total))
        self.call("cuDevicePrimaryCtxRelease_v2", device)
        return free.value


def card_of(index: int) -> str:
    """For a rank, which uses CUDA anyway."""
    driver = _Driver()
    return driver.card(driver.integer("cuDeviceGet", index))


def _report(measured: list[str]) -> dict[str, Any]:
    driver = _Driver()
    count = driver.integer("cuDeviceGetCount")
    with ThreadPoolExecutor() as threads:  # a context takes a good part of a second
        gpus = threads.map(
            lambda at: driver.describe(at, count, not {"all", str(at)}.isdisjoint(measured)), range(count)
        )
        return {"version": driver.integer("cuDriverGetVersion"), "gpus": list(gpus)}


if __name__ == "__main__":
    try:
        print(json.dumps(_report(sys.argv[1:])))
    except OSError as error:
        sys.exit(str(error))
