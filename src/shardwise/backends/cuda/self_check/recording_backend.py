"""A backend that remembers enough of each matrix to give its values back as plain numbers."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from shardwise.backends.cuda.backend import CudaBackend
from shardwise.backends.cuda.device import CudaDevice
from shardwise.backends.cuda.matrices import CudaMatrix
from shardwise.backends.interface import Capacity
from shardwise.distributed.collectives.communicator import Communicator
from shardwise.quantization.codes import Blocks, QuantFormat, dequantize
from shardwise.quantization.tensors import Arrangement
from shardwise.tensors.dtypes import Array, convert
from shardwise.tensors.sources import row_runs


class _Origin(NamedTuple):
    stored: str | QuantFormat  # a dtype, if it is dense
    places: Array | None  # as in an Arrangement, unless the inputs are in order
    bias: Array | None


# Of every backend, since a model and its EAGLE head use some of each other's.
_ORIGINS = WeakKeyDictionary[CudaMatrix, _Origin]()


class RecordingBackend(CudaBackend):
    def __init__(self, gpu: CudaDevice, communicator: Communicator, dtype: str, capacity: Capacity) -> None:
        super().__init__(gpu, communicator, dtype, capacity)
        self.model_gpu, self.model_dtype, self.model_capacity = gpu, dtype, capacity
        self.formats = {dtype}

    def matrix(
        self, shape: tuple[int, int], pieces: Iterable[Array], bias: Array | None, dtype: str | None = None
    ) -> CudaMatrix:
        matrix = super().matrix(shape, pieces, bias, dtype)
        _ORIGINS[matrix] = _Origin(dtype or self.model_dtype, None, bias)
        self.formats.add(dtype or self.model_dtype)
        return matrix

    def quantized_matrix(
        self,
        outputs: int,
        quant_format: QuantFormat,
        arrangement: Arrangement,
        pieces: Iterable[Blocks],
        bias: Array | None,
    ) -> CudaMatrix:
        matrix = super().quantized_matrix(outputs, quant_format, arrangement, pieces, bias)
        places = None if arrangement.is_in_order else arrangement.places.astype(np.int32)
        _ORIGINS[matrix] = _Origin(quant_format, places, bias)
        self.formats.add(quant_format.kind)
        return matrix

    def kind_of(self, matrix: CudaMatrix) -> object:
        """Matrices of one kind take the same kernels."""
        stored, places, bias = _ORIGINS[matrix]
        return stored, places is None, bias is None, matrix.outputs, matrix.inputs

    def format_of(self, matrix: CudaMatrix) -> str:
        stored = _ORIGINS[matrix].stored
        return stored if isinstance(stored, str) else stored.kind

    def plain(self, matrix: CudaMatrix, rows: Sequence[range]) -> tuple[Array, Array | None]:
        """Those rows in float32, and their biases."""
        stored, places, bias = _ORIGINS[matrix]
        values, filled = np.zeros((sum(map(len, rows)), matrix.inputs), np.float32), 0
        for run in row_runs(tuple(rows), matrix.inputs) if values.size else ():
            if isinstance(stored, str):
                piece = convert(self.read_rows(matrix, run), "float32")
            else:
                piece = dequantize(self.read_blocks(matrix, run), stored)
            values[filled : (filled := filled + len(run))] = piece[
                :, slice(matrix.inputs) if places is None else places
            ]
        return values, None if bias is None else bias[[row for run in rows for row in run]]
