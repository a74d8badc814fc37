"""The kernels of a rank that runs a module's own code outside the engine."""

from collections.abc import Iterable
from typing import Any

from shardwise import native
from shardwise.backends.interface import Capacity
from shardwise.backends.registry import FALLBACK, choose_platform
from shardwise.backends.tensor_kernels import TensorKernels, TrainingKernels
from shardwise.backends.worker import MatrixUse
from shardwise.distributed.collectives.communicator import Communicator
from shardwise.distributed.collectives.process_group import ProcessGroup
from shardwise.distributed.rank_setup import RankSetup
from shardwise.distributed.worker.groups import wait_style
from shardwise.distributed.worker.process import RankProcess

_CAPACITY = Capacity(step_tokens=512, step_outputs=1, cache_blocks=0)  # more rows are multiplied in pieces


def open_kernels(
    setup: RankSetup, group: ProcessGroup, communicator: Communicator, dtype: str, rounds_inputs: bool
) -> TensorKernels:
    """With `rounds_inputs`, the CPU multiplies integers even in a float32 model.

    The backends are imported late, since each needs libraries that a host may lack.
    """
    threads = setup.placement.threads
    if setup.device == "cpu" and native.is_built():
        from shardwise.backends.cpu.backend import CpuBackend
        from shardwise.backends.cpu.weight_layout import Arena

        backend = CpuBackend(dtype, _CAPACITY, group, threads, wait_style(setup), Arena())
        backend.rounds_inputs |= rounds_inputs
        return backend.for_tensors()
    if _runs_triton(setup):
        from shardwise.backends.cuda.device import CudaDevice
        from shardwise.backends.cuda.self_check.recording_backend import RecordingBackend

        return RecordingBackend(CudaDevice.of(setup.device), communicator, dtype, _CAPACITY).for_tensors()
    from shardwise.backends.reference.backend import ReferenceBackend

    return ReferenceBackend(setup.device, dtype, _CAPACITY, group, threads).for_tensors()


def open_training_kernels(device: str, group: ProcessGroup, threads: int) -> TrainingKernels:
    """For a rank of a mesh. Off the CPU they are PyTorch's operations."""
    if device == "cpu" and native.is_built():
        from shardwise.backends.cpu.backend import CpuBackend
        from shardwise.backends.cpu.weight_layout import Arena

        sleeping = native.wait_style(spin=False)  # ranks may share cores
        return CpuBackend("float32", _CAPACITY, group, threads, sleeping, Arena()).for_tensors()
    from shardwise.backends.reference.backend import ReferenceBackend

    return ReferenceBackend(device, "float32", _CAPACITY, group, threads).for_tensors()


def check_kernels(process: RankProcess, setup: RankSetup, kernels: Any, uses: Iterable[MatrixUse]) -> None:
    """Once they hold the module's weights."""
    if _runs_triton(setup):
        from shardwise.backends.cuda.self_check.cases import cases_of_matrices
        from shardwise.backends.cuda.self_check.checker import Checker

        Checker(process, setup, uses_graphs=False).check(kernels.backend, cases_of_matrices(uses))


def _runs_triton(setup: RankSetup) -> bool:
    is_on_gpu = setup.device.startswith("cuda") and choose_platform("auto", [setup.device]) is not FALLBACK
    return is_on_gpu and setup.uses_kernels
