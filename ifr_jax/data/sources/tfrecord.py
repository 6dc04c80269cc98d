"""TFRecord files and the `tf.train.Example`s in them, without TensorFlow. Damage raises an `OSError`.

A record is its payload's length (8 bytes), a checksum of that (4), the payload, and a checksum of the payload (4).
"""

import array
import functools
import struct
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np

from ifr_jax.storage import files

Example = Mapping[str, Any]
"""Features by name. Each has a `bytes_list`, a `float_list` and an `int64_list`, which hold `value`s."""

_HEADER = struct.Struct("<8sI")
_CHECKSUM_SIZE = 4
_CHECKSUM_MASK = 0xA282EAD8
_FRAME_SIZE = _HEADER.size + _CHECKSUM_SIZE


def offsets(file: files.File) -> np.ndarray:
    """Returns where each record starts, and then where the last one ends. Payloads are passed over."""
    found = array.array("q", [0])
    with files.stream(file.path) as stream:
        while found[-1] < file.size:
            stream.seek(found[-1])
            found.append(found[-1] + _record_size(stream, found[-1], file.size))
    return np.asarray(found)


def scan(file: files.File) -> Iterator[tuple[int, int, bytes]]:
    """Yields each record's start, size and payload."""
    start = 0
    with files.stream(file.path) as stream:
        while start < file.size:
            size = _record_size(stream, start, file.size)
            yield start, size, _verify_payload(stream.read(size - _HEADER.size), start)
            start += size


def read(file: files.File, start: int, size: int) -> bytes:
    """Returns the payload of one record."""
    return _verify_payload(files.read(file.path, start, size)[_HEADER.size :], start)


def parse(payload: bytes) -> Example:
    example = _example_type()()
    try:
        example.ParseFromString(payload)
    except Exception as error:
        raise OSError("a record is not a tf.train.Example") from error
    return example.features.feature


def only_bytes(example: Example, name: str) -> bytes:
    """Returns a feature that is one byte string."""
    values = example[name].bytes_list.value
    if len(values) != 1:
        raise OSError(f"a record has no feature {name!r} that is one byte string")
    return values[0]


@functools.cache
def _example_type() -> Any:
    from tensorflow_datasets.proto.tf_example_generated_pb2 import Example

    return Example


def _record_size(stream: IO[bytes], start: int, file_size: int) -> int:
    header = stream.read(_HEADER.size)
    if len(header) == _HEADER.size:
        length, checksum = _HEADER.unpack(header)
        if checksum != _checksum(length):
            raise OSError(f"no uncompressed TFRecord starts at byte {start:,}")
        size = int.from_bytes(length, "little") + _FRAME_SIZE
        if start + size <= file_size:
            return size
    raise OSError(f"it is cut short, inside the record at byte {start:,}")


def _verify_payload(body: bytes, start: int) -> bytes:
    payload = body[:-_CHECKSUM_SIZE]
    if int.from_bytes(body[-_CHECKSUM_SIZE:], "little") != _checksum(payload):
        raise OSError(f"the record at byte {start:,} fails its checksum")
    return payload


def _checksum(data: bytes) -> int:
    import google_crc32c

    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + _CHECKSUM_MASK) & 0xFFFFFFFF
