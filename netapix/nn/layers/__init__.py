"""One dataclass for each section of the config language, in a file for each family."""

from netapix.nn.layers import joins, linear, normalization, penalties, pooling, selection, shaping
from netapix.nn.layers.base import Layer

__all__ = ["SECTIONS", "Layer"]

SECTIONS: dict[str, type[Layer]] = {
    member.section: member
    for family in (linear, pooling, normalization, selection, shaping, joins, penalties)
    for member in vars(family).values()
    if isinstance(member, type) and issubclass(member, Layer) and "section" in vars(member)
}
