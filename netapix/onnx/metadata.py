"""The metadata in our ONNX exports, from which `netapix import` restores the model's layers and preprocessing."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

KEY = "netapix"


def _digest(nodes: Iterable[Any]) -> str:
    """A digest of a graph's nodes, since other tools keep a file's metadata when they change its graph."""
    return hashlib.sha256(b"".join(node.SerializeToString() for node in nodes)).hexdigest()


def serialize(metadata: dict[str, Any], nodes: Iterable[Any]) -> str:
    """An `.npw`'s metadata as JSON, with a digest of the exported nodes."""
    return json.dumps(metadata | {"nodes": _digest(nodes)})


def is_present(proto: Any) -> bool:
    return any(entry.key == KEY for entry in proto.metadata_props)


def read(proto: Any) -> dict[str, Any] | None:
    """The `.npw` metadata in a `ModelProto`, or None if it has none, or its graph has changed since the export."""
    text = next((entry.value for entry in proto.metadata_props if entry.key == KEY), "null")
    try:
        metadata = json.loads(text)
    except (ValueError, RecursionError):
        return None
    is_current = isinstance(metadata, dict) and metadata.get("nodes") == _digest(proto.graph.node)
    return metadata if is_current else None
