"""The header of a GGUF file.

The gguf package's reader takes many seconds for a vocabulary, and believes every length and count, so that one damaged
byte can make it fill the memory. The format has no checksum, so a damaged number or weight cannot be noticed.
"""

import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from gguf.constants import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

_FETCHED_SIZES = [1 << bits for bits in (16, 20, 22, 23, 24, 26, 27)]  # a header does not state its size
_MOST_ITEMS = 1 << 21  # of a list; the largest tokenizers have about 500,000 merges
_LONGEST_NAME = 1 << 16
_MOST_AXES = 4
_NUMBERS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))  # struct's codes, by GGUFValueType
_BIG_ENDIAN_VERSIONS = 2 << 24, 3 << 24


class Stored(NamedTuple):
    offset: int
    type: str
    shape: tuple[int, ...]  # outermost first


class BigEndian(ValueError):
    pass


def read_header(head: Callable[[int], bytes], size: int) -> tuple[dict[str, Any], dict[str, Stored]]:
    """The metadata, and the tensors that are not empty. `head` gives so many of the file's first bytes.

    Raises ValueError unless the tensors follow each other and fill the file. A damaged type, shape or count shows so.
    """
    cursor = _Cursor(head, size)
    if cursor.take(4) != b"GGUF":
        raise ValueError("it does not start with GGUF")
    if (version := cursor.number("I")) not in (2, 3):
        raise (BigEndian if version in _BIG_ENDIAN_VERSIONS else ValueError)(f"it has the unknown version {version}")
    tensor_count, key_count = cursor.number("Q"), cursor.number("Q")
    metadata = cursor.named(key_count, lambda: cursor.value(cursor.number("I")))
    listed = cursor.named(tensor_count, cursor.tensor)
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise ValueError("its alignment is no power of two")
    start, end, tensors = cursor.place + -cursor.place % alignment, cursor.place, {}
    for name, each in listed.items():
        end += -end % alignment
        if start + each.offset != end:
            raise ValueError(f"{name} does not start where the tensor before it ends")
        if all(each.shape):
            tensors[name] = each._replace(offset=end)
            end += _bytes_of(name, each)
    if not end <= size <= end + -end % alignment:
        raise ValueError(f"it has {size:,} bytes, and its header describes {end:,}")
    return metadata, tensors


def _bytes_of(name: str, tensor: Stored) -> int:
    weights, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[tensor.type]]
    if math.prod(tensor.shape[-1:]) % weights:
        raise ValueError(f"the rows of {name} are not whole blocks of {tensor.type}")
    return int(math.prod(tensor.shape) // weights * block_bytes)


class _Cursor:
    def __init__(self, head: Callable[[int], bytes], size: int) -> None:
        self._head, self._size, self._data = head, size, b""
        self.place = 0

    def take(self, count: int) -> bytes:
        start, self.place = self.place, self.place + count
        if self.place > len(self._data):
            if self.place > min(self._size, _FETCHED_SIZES[-1]):
                raise ValueError(f"its header needs {self.place:,} bytes, and the file has {self._size:,}")
            self._data = self._head(next(each for each in _FETCHED_SIZES if each >= self.place))
            if self.place > len(self._data):
                raise ValueError("it shrank while it was being read")
        return self._data[start : self.place]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self, most: int, what: str, code: str = "Q") -> int:
        if (count := self.number(code)) > most:
            raise ValueError(f"it states {count:,} {what} before byte {self.place:,}")
        return int(count)

    def named(self, count: int, read: Callable[[], Any]) -> dict[str, Any]:
        """A run of zeros ends at its second name, however large the count."""
        found = {}
        for _ in range(count):
            if (name := self.take(self.count(_LONGEST_NAME, "characters of a name")).decode()) in found:
                raise ValueError(f"it has {name!r:.80} twice")
            found[name] = read()
        return found

    def value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self.take(self.number("Q")).decode()
        if kind != GGUFValueType.ARRAY:
            return self.number(self._code(kind))
        kind, count = self.number("I"), self.count(_MOST_ITEMS, "items of a list")
        if kind == GGUFValueType.STRING:  # a token may be part of a character
            return [self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace") for _ in range(count)]
        layout = struct.Struct(f"<{count}{self._code(kind)}")
        return list(layout.unpack(self.take(layout.size)))

    def tensor(self) -> Stored:
        shape = [self.number("Q") for _ in range(self.count(_MOST_AXES, "axes of a tensor", "I"))]
        kind = GGMLQuantizationType(self.number("I"))
        return Stored(self.number("Q"), kind.name, tuple(reversed(shape)))

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise ValueError(f"it has a value of the unknown type {kind} before byte {self.place:,}")
        return _NUMBERS[kind]
