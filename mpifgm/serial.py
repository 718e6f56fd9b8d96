"""Plain values and arrays as bytes, for messages and checkpoints. Reading runs no stored code.

Layout: the header's length (one byte, or 255 and four more), a msgpack header, then the arrays' memory.
Sequences come back as tuples, and arrays as views of the buffer.
"""

import math
import struct
from typing import Any, BinaryIO

import msgpack
import numpy as np

_ARRAY, _SET = 1, 2
_ALIGNMENT = 8
_LONG_HEADER = 255


def dumps(value: Any) -> bytearray:
    head, arrays, size = _lay_out(value)
    buffer = bytearray(len(head) + size)
    buffer[: len(head)] = head
    for offset, array in arrays:
        _view(buffer, array.dtype.str, array.shape, len(head) + offset)[...] = array
    return buffer


def dump(value: Any, file: BinaryIO) -> None:
    """Writes what `dumps` returns, without a second copy of the arrays in memory."""
    head, arrays, _ = _lay_out(value)
    start = file.tell() + file.write(head)
    for offset, array in arrays:
        file.write(bytes(start + offset - file.tell()))
        file.write(np.ascontiguousarray(array).data)


def _lay_out(value: Any) -> tuple[bytes, list[tuple[int, np.ndarray]], int]:
    """The padded header, each array with its offset after that, and the arrays' total size."""
    arrays: list[tuple[int, np.ndarray]] = []
    size = 0

    def extend(item: Any) -> Any:
        nonlocal size
        if isinstance(item, np.generic):
            return item.item()
        if isinstance(item, set):
            return msgpack.ExtType(_SET, msgpack.packb(sorted(item)))
        if not isinstance(item, np.ndarray) or item.dtype.hasobject:
            raise TypeError(f"cannot serialise {type(item).__name__}")
        offset = size + -size % item.itemsize
        arrays.append((offset, item))
        size = offset + item.nbytes
        return msgpack.ExtType(_ARRAY, msgpack.packb((item.dtype.str, item.shape, offset)))

    header = msgpack.packb(value, default=extend)
    short = len(header) < _LONG_HEADER
    head = (bytes([len(header)]) if short else struct.pack("<BI", _LONG_HEADER, len(header))) + header
    return head + bytes(-len(head) % _ALIGNMENT if arrays else 0), arrays, size


def loads(buffer: bytearray) -> Any:
    first, length = (1, buffer[0]) if buffer[0] < _LONG_HEADER else (5, *struct.unpack_from("<I", buffer, 1))
    end = first + length
    start = end + -end % _ALIGNMENT

    def restore(code: int, data: bytes) -> Any:
        if code == _SET:
            return set(msgpack.unpackb(data))
        dtype, shape, offset = msgpack.unpackb(data)
        return _view(buffer, dtype, shape, start + offset)

    return msgpack.unpackb(buffer[first:end], ext_hook=restore, use_list=False, strict_map_key=False)


def _view(buffer: bytearray, dtype: str, shape: tuple[int, ...], offset: int) -> np.ndarray:
    return np.frombuffer(buffer, dtype, math.prod(shape), offset).reshape(shape)
