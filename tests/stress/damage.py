"""Random damage to bytes, texts, JSON and archives. `rng` is a `random.Random`, so that a seed gives the file again."""

import io
import json
import re
import struct
import zipfile
import zlib

from netapix.formats import trailer

NUMBERS = [0, -1, 1, 2, 3, 7, 255, 65536, 2**24, 2**30, 2**31 - 1, -(2**31)]
WORDS = [
    *map(str, NUMBERS), "", "nan", "inf", "1e999", "1e-999", "1e38", "9" * 400, "0,5", "0.5", "5%", "same", "global",
    "input", "Total", "9999-12-31", "0001-01-01", '"', "\0", "é٣",
]  # fmt: skip
ODD_VALUES = [
    None, True, -1, 0, 2**70, 0.5, 1e300, float("nan"), "", "x", "\ud800", [], [0], [[1.0], [0.0]], [1, 1], {},
    {"a": 1}, [10**6] * 3,
]  # fmt: skip


def damaged_bytes(rng, content, byte_order="<"):
    """Bytes that are cut, added or overwritten, most often in a header."""
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(min(len(content), rng.choice([24, 140, 10**9])) or 1)
        match rng.randrange(5):
            case 0:
                del content[at : at + rng.choice([1, 4, 10**9])]
            case 1:
                content[at:at] = rng.randbytes(rng.choice([1, 4, 60]))
            case 2:
                content[at : at + 1] = rng.randbytes(1)
            case _:
                word = at // 4 * 4
                content[word : word + 4] = struct.pack(f"{byte_order}i", rng.choice(NUMBERS))
    return bytes(content)


def damaged_text(rng, text):
    """A text with some values replaced, and some lines dropped or copied."""
    for _ in range(rng.choice([1, 1, 2, 4])):
        words = list(re.finditer(r"[\w.]+", text))
        if words and rng.random() < 0.6:
            values = [word for word in words if text[word.start() - 1] in '=:,;">']
            word = rng.choice(values or words)
            replacement = rng.choice([rng.choice(WORDS), rng.choice(words)[0]])
            text = text[: word.start()] + replacement + text[word.end() :]
        else:
            lines = text.split("\n")
            at = rng.randrange(len(lines))
            other = rng.randrange(len(lines))
            lines[at : at + rng.randrange(3)] = lines[other : other + rng.randrange(4)]
            text = "\n".join(lines)
    return text


def damaged_text_file(rng, text):
    return damaged_bytes(rng, text.encode()) if rng.random() < 0.1 else damaged_text(rng, text).encode()


def damaged_json(rng, value):
    """A JSON value with one odd part."""
    if isinstance(value, dict) and value and rng.random() < 0.95:
        name = rng.choice(list(value))
        return value | {name: damaged_json(rng, value[name])}
    if isinstance(value, list) and value and rng.random() < 0.6:
        at = rng.randrange(len(value))
        return [*value[:at], damaged_json(rng, value[at]), *value[at + 1 :]]
    if isinstance(value, str) and rng.random() < 0.8:
        return damaged_text(rng, value)
    return rng.choice(ODD_VALUES)


def damaged_with_trailer(rng, path):
    """An `.npw` or a `resume.state`, mostly with a fresh checksum, so that the damage reaches the code behind it."""
    body, metadata, version = trailer.read(path)
    draw = rng.random()
    if draw < 0.4:
        return damaged_bytes(rng, bytes(body) if draw < 0.3 else path.read_bytes())
    if draw < 0.5:
        body = damaged_bytes(rng, body)
    else:
        metadata = damaged_json(rng, metadata)
    text = json.dumps(metadata).encode()
    content = bytes(body) + trailer.START + struct.pack("<I", version) + text + struct.pack("<I", len(text))
    return content + struct.pack("<I", zlib.crc32(content)) + trailer.END


def damaged_workbook(rng, content):
    """An `.xlsx`, mostly as a sound archive with damaged XML inside."""
    if rng.random() < 0.1:
        return damaged_bytes(rng, content)
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(result, "w") as archive:
        victim = rng.choice(["xl/worksheets/sheet1.xml", rng.choice(source.namelist())])
        for name in source.namelist():
            member = source.read(name)
            archive.writestr(name, damaged_text_file(rng, member.decode()) if name == victim else member)
    return result.getvalue()
