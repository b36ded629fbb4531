"""The trailer that ends our binary files: versioned JSON metadata, and a checksum of the whole file.

    START, version (uint32), JSON, its length (uint32), CRC-32 of all before (uint32), END

It has a marker at both ends so that neither truncation nor a flipped bit can make it pass for bytes to ignore.
"""

import json
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from netapix import limits
from netapix.errors import WeightsError
from netapix.formats.atomic import atomic_write, retrying

START = b"\x89NETAPIX"
END = b"XIPATEN\x89"
VERSION = 3
_UINT32 = struct.Struct("<I")


def write(path: Path, body: Sequence[bytes | memoryview], metadata: dict[str, Any]) -> None:
    """Atomically write a file: the parts of its `body`, and then a trailer."""
    text = json.dumps(metadata, separators=(",", ":")).encode()
    parts = [*body, START, _UINT32.pack(VERSION), text, _UINT32.pack(len(text))]
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    atomic_write(path, *parts, _UINT32.pack(checksum), END)


def read(path: Path) -> tuple[memoryview, dict[str, Any] | None, int]:
    """A file's body, metadata and format version. Without a trailer, these are the whole file, None and 0."""
    limits.require_memory(3 * path.stat().st_size, f"{path}: reading this file", "is it the right one?")
    content = memoryview(retrying(path.read_bytes))  # a run may be replacing it
    if content[-len(END) :] != END:
        return content, None, 0

    def uint32_at(offset: int) -> int:
        return _UINT32.unpack_from(content, offset)[0]

    damaged = WeightsError(f"{path}: this file is damaged: its checksum does not match; use another copy")
    checksum_offset = len(content) - len(END) - _UINT32.size
    length_offset = checksum_offset - _UINT32.size
    if length_offset < 0 or zlib.crc32(content[:checksum_offset]) != uint32_at(checksum_offset):
        raise damaged

    json_length = uint32_at(length_offset)
    json_offset = length_offset - json_length
    version_offset = json_offset - _UINT32.size
    body_length = version_offset - len(START)
    if body_length < 0 or content[body_length:version_offset] != START or json_length > limits.DESCRIPTION_BYTES:
        raise damaged

    version = uint32_at(version_offset)
    if version > VERSION:
        raise WeightsError(
            f"{path}: this file has format version {version}, and this netapix reads up to {VERSION}; upgrade netapix"
        )

    try:
        metadata = json.loads(bytes(content[json_offset:length_offset]))
    except (ValueError, RecursionError):
        raise damaged from None
    if not isinstance(metadata, dict):
        raise damaged
    return content[:body_length], metadata, version
