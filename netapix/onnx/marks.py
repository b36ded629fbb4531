"""What our ONNX files carry so that they can be read back as the layers that they were."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

KEY = "netapix"


def _digest(nodes: Iterable[Any]) -> str:
    """Other tools keep a file's metadata when they change its graph."""
    return hashlib.sha256(b"".join(node.SerializeToString() for node in nodes)).hexdigest()


def marked(facts: dict[str, Any], nodes: Iterable[Any]) -> str:
    return json.dumps(facts | {"nodes": _digest(nodes)})


def facts_of(model: Any) -> dict[str, Any] | None:
    """An `.npw`'s trailer, if this ONNX model has one that still describes it."""
    try:
        facts = json.loads(next((entry.value for entry in model.metadata_props if entry.key == KEY), "null"))
    except (ValueError, RecursionError):
        return None
    return facts if isinstance(facts, dict) and facts.get("nodes") == _digest(model.graph.node) else None
