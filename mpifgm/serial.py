"""Plain values and arrays as bytes, for messages and checkpoints. Reading runs no stored code.

Layout: the header's length (one byte, then four and eight more if need be), a msgpack header, then the arrays' memory.
Sequences come back as tuples, and arrays as views of the buffer. `as_type` then gives them their classes back.
"""

import dataclasses
import functools
import math
import operator
import re
import struct
from collections.abc import Sequence
from typing import Any, BinaryIO, ClassVar, get_origin, get_type_hints

import msgpack
import numpy as np
from pydantic import ConfigDict, TypeAdapter, ValidationError

from mpifgm.errors import ProtocolError

_ARRAY, _SET = 1, 2
_ALIGNMENT = 8
_LENGTHS = (("<I", 2**8 - 1), ("<Q", 2**32 - 1))  # a longer field, and the value of the one before that announces it
_SURELY_SMALL = 1024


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
        if dataclasses.is_dataclass(item):
            return tuple(vars(item).values())
        if isinstance(item, set):
            return msgpack.ExtType(_SET, msgpack.packb(sorted(item)))
        if not isinstance(item, np.ndarray) or item.dtype.hasobject:
            raise TypeError(f"cannot serialise {type(item).__name__}")
        offset = size + -size % item.itemsize
        arrays.append((offset, item))
        size = offset + item.nbytes
        return msgpack.ExtType(_ARRAY, msgpack.packb((item.dtype.str, item.shape, offset)))

    header = msgpack.packb(value, default=extend)
    head = bytes([min(len(header), 255)])
    for form, longer in _LENGTHS:
        head += struct.pack(form, min(len(header), 256 ** struct.calcsize(form) - 1)) * (len(header) >= longer)
    head += header
    return head + bytes(-len(head) % _ALIGNMENT if arrays else 0), arrays, size


def loads(buffer: bytearray) -> Any:
    """Any bytes give a value or a `ProtocolError`, in memory that follows their length."""
    try:
        return _loads(buffer)
    except (ValueError, TypeError, IndexError, OverflowError, struct.error, msgpack.UnpackException) as error:
        raise ProtocolError(f"a frame is damaged: {type(error).__name__}") from error


def as_type(hint: Any, value: Any) -> Any:
    """What `loads` gave, as an instance of `hint`."""
    try:
        return _adapter(hint).validate_python(value)
    except (ValidationError, TypeError) as error:
        raise ProtocolError("a field has the wrong type") from error


def as_arguments(target: Any, values: Sequence[Any]) -> tuple[Any, ...]:
    """For a call of a function, or of a dataclass."""
    return as_type(_signature(target, len(values)), tuple(values))


@functools.cache
def _signature(target: Any, count: int) -> Any:
    hints = [hint for name, hint in hints_of(target).items() if name != "return" and get_origin(hint) is not ClassVar]
    return tuple.__class_getitem__(tuple(hints[:count]))


def as_field(owner: type, name: str, value: Any) -> Any:
    return as_type(hints_of(owner).get(name, Any), value)


@functools.cache
def hints_of(owner: Any) -> dict[str, Any]:
    return get_type_hints(owner, include_extras=True)


@functools.cache
def _adapter(hint: Any) -> TypeAdapter[Any]:
    return TypeAdapter(hint, config=ConfigDict(strict=True, arbitrary_types_allowed=True))


def _loads(buffer: bytearray) -> Any:
    first, length = 1, buffer[0]
    for form, longer in _LENGTHS:
        if length == longer:
            first, length = first + struct.calcsize(form), struct.unpack_from(form, buffer, first)[0]
    end = first + length
    start = end + -end % _ALIGNMENT

    def restore(code: int, data: bytes) -> Any:
        if code == _SET:
            return set(_unpack(data))
        dtype, shape, offset = _unpack(data)
        if not (re.fullmatch(r"[<|][biuf][1248]", dtype) and len(shape) <= 32 and min(offset, 0, *shape) == 0):
            raise ValueError("not an array of numbers")
        return _view(buffer, dtype, tuple(map(operator.index, shape)), start + offset)

    return _unpack(memoryview(buffer)[first:end], ext_hook=restore)


def _unpack(data: bytes | memoryview, **options: Any) -> Any:
    if len(data) > _SURELY_SMALL:  # msgpack allocates a list at its stated length, so see first that all is there
        walker = msgpack.Unpacker(max_buffer_size=len(data))
        walker.feed(data)
        walker.skip()
    return msgpack.unpackb(data, use_list=False, strict_map_key=False, **options)


def _view(buffer: bytearray, dtype: str, shape: tuple[int, ...], offset: int) -> np.ndarray:
    return np.frombuffer(buffer, dtype, math.prod(shape), offset).reshape(shape)
