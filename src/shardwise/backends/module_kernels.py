"""The kernels of a rank that runs a module's own code outside the engine."""

from shardwise import native
from shardwise.backends.interface import Capacity
from shardwise.backends.registry import FALLBACK, choose_platform
from shardwise.backends.tensor_kernels import TensorKernels
from shardwise.distributed.collectives.communicator import Communicator
from shardwise.distributed.collectives.process_group import ProcessGroup
from shardwise.distributed.rank_setup import RankSetup
from shardwise.distributed.worker.groups import wait_style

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
    if setup.device.startswith("cuda") and choose_platform("auto", [setup.device]) is not FALLBACK:
        from shardwise.backends.cuda.backend import CudaBackend
        from shardwise.backends.cuda.device import CudaDevice

        return CudaBackend(CudaDevice.of(setup.device), communicator, dtype, _CAPACITY).for_tensors()
    from shardwise.backends.reference.backend import ReferenceBackend

    return ReferenceBackend(setup.device, dtype, _CAPACITY, group, threads).for_tensors()
