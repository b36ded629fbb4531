"""The trailer that ends our binary files: versioned JSON, and a checksum of the whole file.

    START, version (uint32), JSON, its length (uint32), CRC-32 of all before (uint32), END

It has a mark at both ends so that neither a cut nor a changed bit can make it pass for bytes to ignore.
"""

import json
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from netapix import limits
from netapix.errors import WeightsError
from netapix.formats.files import write_whole

START = b"\x89NETAPIX"
END = b"XIPATEN\x89"
VERSION = 3
_WORD = struct.Struct("<I")


def write(path: Path, body: Sequence[bytes | memoryview], facts: dict[str, Any]) -> None:
    text = json.dumps(facts, separators=(",", ":")).encode()
    parts = [*body, START, _WORD.pack(VERSION), text, _WORD.pack(len(text))]
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    write_whole(path, *parts, _WORD.pack(checksum), END)


def split(path: Path) -> tuple[memoryview, dict[str, Any] | None, int]:
    """A file's body, and its trailer's facts and version; or, without a trailer, all of it, None and 0."""
    limits.require_memory(3 * path.stat().st_size, f"{path}: reading this file", "is it the right one?")
    content = memoryview(path.read_bytes())
    if content[-len(END) :] != END:
        return content, None, 0
    damaged = WeightsError(f"{path}: this file is damaged: its checksum does not match; use another copy")
    stop = len(content) - len(END) - 2 * _WORD.size
    if stop < 0 or zlib.crc32(content[: stop + 4]) != _WORD.unpack_from(content, stop + 4)[0]:
        raise damaged
    text_start = stop - _WORD.unpack_from(content, stop)[0]
    start = text_start - _WORD.size - len(START)
    if start < 0 or content[start : start + len(START)] != START or stop - text_start > limits.DESCRIPTION_BYTES:
        raise damaged
    if (version := _WORD.unpack_from(content, start + len(START))[0]) > VERSION:
        raise WeightsError(
            f"{path}: this file has format version {version}, and this netapix reads up to {VERSION}; upgrade netapix"
        )
    try:
        facts = json.loads(bytes(content[text_start:stop]))
    except (ValueError, RecursionError):
        raise damaged from None
    if not isinstance(facts, dict):
        raise damaged
    return content[:start], facts, version
