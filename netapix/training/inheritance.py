"""What a run takes over from the weights that it starts from."""

from collections.abc import Mapping
from pathlib import Path

from netapix import notices
from netapix.errors import WeightsError, listing
from netapix.formats.description import Description
from netapix.nn.graph import Graph
from netapix.nn.network import Network


def inherit_description(found: Description, inherited: Description | None, network: Network) -> Description:
    """The data's description in the network's shapes. Starting weights keep the meaning that they had."""
    merged = found.replace(input_shape=network.input_shape, target_shape=network.output_shape)
    if inherited and inherited.input_size == merged.input_size:
        merged = merged.replace(columns=inherited.columns or found.columns, input_scaling=inherited.input_scaling)
    if inherited and inherited.target_size == merged.target_size:
        same_classes = inherited.classes and set(found.classes or ()) <= set(inherited.classes)
        merged = merged.replace(
            classes=inherited.classes if same_classes else found.classes, target_scaling=inherited.target_scaling
        )
    return merged


def adopt_weights(network: Network, start: Graph, path: Path, partial: bool) -> None:
    """Copy starting weights, matching the layers that have any in order."""
    graph = network._wiring
    ours, theirs = ([vertex for vertex in side.layers if vertex.slots] for side in (graph, start))
    misfits = []
    for index, vertex in enumerate(ours):
        needed = {role: slot.weight.shape for role, slot in vertex.slots.items()}
        found = {role: slot.weight.shape for role, slot in theirs[index].slots.items()} if index < len(theirs) else {}
        if needed == found:
            for role, slot in vertex.slots.items():
                slot.value.data = theirs[index].slots[role].value.numpy()
        else:
            misfits.append(
                (graph.title(vertex), f"needs {_shapes(needed)}, but the file has {_shapes(found) or 'no more layers'}")
            )
    if len(theirs) > len(ours):
        misfits.append((f"the file's {start.title(theirs[len(ours)])}", "has no place in the config"))
    if misfits and (not partial or len(misfits) >= len(ours) + (len(theirs) > len(ours))):
        advice = "no layer fits" if partial else "--partial loads the layers that fit"
        raise WeightsError(f"{path}: these weights belong to another network: {' '.join(misfits[0])}; {advice}")
    if misfits:
        notices.warn(f"{path}: loaded the layers that fit, and left out {listing([title for title, _ in misfits], 50)}")


def _shapes(shapes: Mapping[str, tuple[int, ...]]) -> str:
    return " and ".join(f"{role} {'x'.join(map(str, shape))}" for role, shape in shapes.items())
