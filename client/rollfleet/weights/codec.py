"""The bytes of a block: a msgpack list of byte planes, each one zstd frame. Lossless for every bit pattern.

A whole block has one plane for each byte of a word. A sparse block describes each change by its gap from the last one
and by the integer step of its bits. The gap's high part and the step are both small, so they share one symbol: apart,
each would cost Huffman's minimum of one bit. Whatever does not fit its half of the symbol follows in planes of its own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import numpy as np
import zstandard
from numpy.typing import NDArray

from rollfleet.errors import WeightsError
from rollfleet.wire.weights import MAX_BLOCK_BYTES

# Unsigned integers of one, two or four bytes.
Words = NDArray[Any]

_ESCAPE = 15
_GAP_BYTES = 4
# The planes hold few real repeats, and a chance match costs more than the literals that it replaces.
_ENTROPY_ONLY = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, min_match=7, write_checksum=1
)


def reuse_freed_buffers() -> None:
    """glibc returns buffers to the kernel until it has freed a larger one, and faulting them in again is slow."""
    bytes(2 * MAX_BLOCK_BYTES)


def encode_whole(words: Words) -> bytes:
    return _pack(_planes(words))


def decode_whole(payload: bytes, count: int, word_bytes: int) -> Words:
    with _unpacked(payload, word_bytes) as frames:
        return _words(frames, count)


def encode_changes(index: NDArray[np.int32], steps: Words) -> bytes:
    """`index` rises strictly. A step is new bits minus old bits, wrapping, and never zero."""
    gaps = np.diff(index, prepend=np.int32(-1)).view(np.uint32)
    gaps -= 1
    sign = (steps.view(f"i{steps.itemsize}") >> (8 * steps.itemsize - 1)).view(steps.dtype)
    high, far = _escape(gaps >> 8)
    size, wide = _escape(((steps << 1) ^ sign) - 1)
    return _pack([high * np.uint8(16) + size, gaps.astype(np.uint8), *_planes(far), *_planes(wide)])


def decode_changes(payload: bytes, changes: int, reach: int, word_bytes: int) -> tuple[NDArray[np.int32], Words]:
    """The inverse of `encode_changes`. Every index is below `reach`."""
    with _unpacked(payload, 2 + _GAP_BYTES + word_bytes) as frames:
        symbols = _plane(frames[0], changes)
        gaps = _unescape(symbols >> 4, frames[2 : 2 + _GAP_BYTES])
        gaps <<= 8
        gaps |= _plane(frames[1], changes)
        zigzag = _unescape(symbols & _ESCAPE, frames[2 + _GAP_BYTES :])
        if int(gaps.sum(dtype=np.uint64)) + changes > reach:
            raise ValueError("it changes words outside its spans")
    gaps += 1
    gaps[:1] -= 1
    zigzag += 1
    return np.cumsum(gaps.view(np.int32), dtype=np.int32), (zigzag >> 1) ^ -(zigzag & 1)


def _escape(values: Words) -> tuple[Words, Words]:
    return np.minimum(values, _ESCAPE).astype(np.uint8), values[np.flatnonzero(values >= _ESCAPE)] - _ESCAPE


def _unescape(nibbles: Words, frames: list[memoryview]) -> Words:
    escaped = np.flatnonzero(nibbles == _ESCAPE)
    values: Words = nibbles.astype(f"u{len(frames)}")
    values[escaped] = _words(frames, len(escaped)) + _ESCAPE
    return values


def _planes(words: Words) -> list[Words]:
    return [(words >> 8 * byte if byte else words).astype(np.uint8) for byte in range(words.itemsize)]


def _words(frames: list[memoryview], count: int) -> Words:
    words: Words = _plane(frames[-1], count).astype(f"u{len(frames)}")
    for frame in frames[-2::-1]:
        words *= 256
        words |= _plane(frame, count)
    return words


def _pack(planes: list[Words]) -> bytes:
    compressor = zstandard.ZstdCompressor(compression_params=_ENTROPY_ONLY)
    return msgspec.msgpack.encode([compressor.compress(plane.data) if len(plane) else b"" for plane in planes])


def _plane(frame: memoryview, count: int) -> Words:
    # Checked first, since zstd allocates whatever size a frame claims.
    if (zstandard.frame_content_size(frame) if frame else 0) != count:
        raise ValueError("a plane has the wrong length")
    return np.frombuffer(zstandard.ZstdDecompressor().decompress(frame) if frame else b"", np.uint8)


@contextmanager
def _unpacked(payload: bytes, planes: int) -> Iterator[list[memoryview]]:
    try:
        # A tuple's length is checked as it is read, so a list of a million planes is never built.
        yield list(msgspec.msgpack.decode(payload, type=tuple[(memoryview,) * planes]))  # type: ignore[misc]
    except (ValueError, msgspec.DecodeError, zstandard.ZstdError) as error:
        raise WeightsError(f"a block is corrupt: {error}") from error
