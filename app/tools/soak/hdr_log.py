"""HdrHistogram's interval log, version 1.2, which its plotters and libraries read."""

import base64
import struct
import zlib
from collections.abc import Iterator

import numpy as np

from warptape.stream.latency import LATENCY_MAX_NS, SIGNIFICANT_DIGITS, Histogram

_ENCODING_COOKIE = 0x1C849313
_COMPRESSION_COOKIE = 0x1C849314


def heading(comment: str, start_s: float) -> str:
    return (
        "#[Histogram log format version 1.2]\n"
        f"#{comment}\n"
        f"#[StartTime: {start_s:.3f} (seconds since epoch)]\n"
        '"StartTimestamp","Interval_Length","Interval_Max","Interval_Compressed_Histogram"\n'
    )


def interval_line(histogram: Histogram, start_s: float, length_s: float) -> str:
    max_ms = histogram.percentiles_ns([100])[0] // 1_000_000
    counts = b"".join(_zigzag_varints(histogram))
    # After the length: the index offset, the digits, the range, and the ratio of integers to doubles.
    header = struct.pack(">4I2Qd", _ENCODING_COOKIE, len(counts), 0, SIGNIFICANT_DIGITS, 1, LATENCY_MAX_NS, 1)
    compressed = zlib.compress(header + counts)
    encoded = base64.b64encode(struct.pack(">2I", _COMPRESSION_COOKIE, len(compressed)) + compressed)
    return f"{start_s:f},{length_s:f},{max_ms:f},{encoded.decode()}\n"


def _zigzag_varints(histogram: Histogram) -> Iterator[bytes]:
    """Each count up to the last that is not zero. A run of zeros is written as minus its length."""
    buckets = np.flatnonzero(histogram.counts)
    zeros_before = np.diff(buckets, prepend=-1) - 1
    for zeros, count in zip(zeros_before.tolist(), histogram.counts[buckets].tolist(), strict=True):
        if zeros:
            yield _varint(2 * zeros - 1)
        yield _varint(2 * count)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
