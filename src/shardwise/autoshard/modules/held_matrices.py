"""A rank's shard of one weight in a backend: reading it in, and reading it back."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from shardwise.autoshard.modules.matrix_sources import matrix_of
from shardwise.autoshard.modules.outliers import find_outliers, set_apart
from shardwise.autoshard.modules.padded_rows import PaddedRows
from shardwise.backends.interface import Matrix
from shardwise.backends.tensor_kernels import TensorKernels
from shardwise.models.held_weights import HeldMatrix, Placing
from shardwise.quantization.codes import Blocks, QuantFormat, dequantize
from shardwise.quantization.formats.registry import FORMATS
from shardwise.quantization.input_scales import InputScales
from shardwise.quantization.tensors import QuantizedTensor, RoundedTensor
from shardwise.sharding.ranges import Ranges, consecutive, total_length
from shardwise.tensors.dtypes import Array, convert, dtype_name
from shardwise.tensors.gather import Index, Patch
from shardwise.tensors.sources import TensorSource, indices_of, read_in_pieces, row_runs
from shardwise.tensors.torch_arrays import to_tensor
from shardwise.tensors.views import Transposed


@dataclass(frozen=True)
class MatrixReader:
    kernels: TensorKernels
    device: torch.device
    in_engine: bool
    count_read: Callable[[int], None]


class HeldMatrices:
    """One matrix, or one for each expert of a stack. Each is [outputs, inputs], even if the weight is not."""

    def __init__(
        self,
        reader: MatrixReader,
        source: TensorSource,
        selection: Sequence[Ranges],
        is_transposed: bool,
        kind: str | None,
        dtypes: tuple[torch.dtype, torch.dtype],
        norm_weight: Tensor | None = None,
    ) -> None:
        """`kind` is the format to round to. `dtypes` are the model's, and the one that its code is to see.

        `norm_weight` is what has probably scaled its inputs.
        """
        self.kernels, self.device, self.in_engine = reader.kernels, reader.device, reader.in_engine
        (self._stored_dtype, self.dtype), self.is_transposed, self.is_stack = dtypes, is_transposed, len(selection) > 2
        self._rows, self._columns = selection[-2:][:: -1 if is_transposed else 1]
        self.outputs, self.inputs = total_length(self._rows), total_length(self._columns)
        self.experts: list[int | None] = indices_of(selection[0]).tolist() if self.is_stack else [None]
        self.is_quantized = kind is not None
        self.is_packed = True  # until a dense one is unpacked, since its copy may then be written to
        self.padded_rows: PaddedRows | None = None  # during a call that skips them
        self.formats: list[QuantFormat] = []
        self._placings: list[Placing] = []
        self._unpacked: Tensor | None = None
        self._outliers = find_outliers(norm_weight, self.inputs)
        before = self.kernels.backend.weight_bytes
        self.matrices = [self._read(matrix_of(source, each, is_transposed), kind, reader) for each in self.experts]
        self.nbytes = self.kernels.backend.weight_bytes - before

    @property
    def version(self) -> int:
        """Counts the writes to it."""
        return 0 if self._unpacked is None or self.is_quantized else self._unpacked._version

    def keep_unpacked(self) -> Tensor:
        if self._unpacked is None:
            # torch refuses writes to an inference tensor and to its views, which would otherwise be lost.
            with torch.inference_mode(self.is_quantized):
                self._unpacked, self.is_packed = self.unpacked(), self.is_quantized
            # A step that the engine has recorded may still read them.
            if (
                not self.is_packed
                and not self.in_engine
                and (discard := getattr(self.kernels.backend, "discard", None))
            ):
                for matrix in self.matrices:
                    discard(matrix)
        return self._unpacked

    def unpacked(self) -> Tensor:
        """In the weight's own shape."""
        if self._unpacked is not None:
            return self._unpacked
        with _disable_current_modes(), torch._C.DisableTorchFunction():  # no step that is recorded is to repeat this
            shape = (self.outputs, self.inputs)[:: -1 if self.is_transposed else 1]
            values = torch.empty(len(self.matrices), *shape, dtype=self.dtype, device=self.device)
            for place, matrix in enumerate(values.mT if self.is_transposed else values):
                for run in row_runs((range(self.outputs),), self.inputs) if self.inputs else ():
                    matrix[run.start : run.stop] = to_tensor(self._read_rows(place, run))
            return (values if self.is_stack else values[0]).data  # which has counted no writes

    def dense_part(self, index: Index) -> Array:
        """`weight[index]`, while it is packed."""
        places = range(len(self.matrices))[index[0] if self.is_stack else slice(1)]
        rows, columns = index[-2:][:: -1 if self.is_transposed else 1]
        parts = np.stack([self._read_rows(place, range(self.outputs)[rows])[:, columns] for place in places])
        parts = parts.swapaxes(1, 2) if self.is_transposed else parts
        return parts if self.is_stack else parts[0]

    def quantized_patches(self, expert: int | None, plane: str, wanted: range) -> Iterator[Patch]:
        if expert not in self.experts or not self.outputs:
            return
        place, backend = self.experts.index(expert), self.kernels.backend
        kind, places, groups = self._placings[place]
        places = np.arange(self.inputs) if isinstance(places, slice) else places
        for run, own in zip(self._columns, consecutive(list(map(len, self._columns))), strict=True):
            placing = Placing(kind, places[own.start : own.stop], groups)
            yield from HeldMatrix(backend, self.matrices[place], 0, self._rows, run, placing).patches(plane, wanted)

    def _read(self, source: TensorSource, kind: str | None, reader: MatrixReader) -> Matrix:
        if kind is None:
            dtype = dtype_name(self._stored_dtype)
            pieces = (convert(piece, dtype) for piece in self._pieces(source, reader))
            return self.kernels.backend.matrix((self.outputs, self.inputs), pieces, None, dtype)
        quantized = source if isinstance(source, QuantizedTensor) else _rounded(source, kind)
        arrangement = quantized.arrange(self._columns)
        held, old_blocks = set_apart(arrangement, self._outliers) if self._outliers else (arrangement, None)
        self.formats.append(quantized.quant_format)
        self._placings.append(Placing.of(quantized.quant_format, held))

        def blocks() -> Iterator[Blocks]:
            for piece in quantized.pieces(self._rows, arrangement) if self.inputs else ():
                reader.count_read(len(piece.codes) * self.inputs)
                if old_blocks is not None:
                    codes, scales = (each.take(old_blocks, 1) for each in (piece.codes, piece.scales))
                    zeros = None if piece.zeros is None else piece.zeros.take(old_blocks, 1)
                    input_scales = None if piece.input_scales is None else piece.input_scales[old_blocks]
                    piece = Blocks(codes, scales, zeros, piece.factors, input_scales)
                yield piece

        return self.kernels.backend.quantized_matrix(self.outputs, quantized.quant_format, held, blocks(), None)

    def _pieces(self, source: TensorSource, reader: MatrixReader) -> Iterator[Array]:
        if not self.outputs * self.inputs:
            return
        selection = [self._rows, self._columns]
        # A run of outputs has a little of every row in the file.
        for piece in [source.read(selection)] if isinstance(source, Transposed) else read_in_pieces(source, selection):
            reader.count_read(piece.size)
            yield piece

    def _read_rows(self, place: int, rows: range) -> Array:
        if not self.is_quantized:
            return self.kernels.backend.read_rows(self.matrices[place], rows)
        blocks = self.kernels.backend.read_blocks(self.matrices[place], rows)
        return dequantize(blocks, self.formats[place])[:, self._placings[place].places]


def _rounded(source: TensorSource, kind: str) -> RoundedTensor:
    return RoundedTensor(source, kind, InputScales.of_weights([source]) if FORMATS[kind].bits < 8 else None)
