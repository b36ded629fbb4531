"""Weights packed into panels: strips as wide as the widest tile, whose rows follow each other in memory."""

from collections.abc import Sequence
from typing import TypeAlias

from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.blocks import copy, transpose
from netapix.backends.cpu.kernels.pairs import paired_columns, paired_rows
from netapix.backends.cpu.kernels.product import PANEL_WIDTH, Matrix, matrix, multiply
from netapix.backends.cpu.runtime.plan import Address, Part, Plan, runs, whole_vectors

Panels: TypeAlias = list[tuple[int, Matrix]]  # each with its first column


def packed_panels(
    plan: Plan, w: Address, rows: int, columns: int, strips: Sequence[tuple[int, int]] = (), turned: bool = False,
    paired: bool = False,
) -> list[Panels]:  # fmt: skip
    """A phase that packs a matrix or, if it is `turned`, the transpose of what `w` holds.

    The panels come strip by strip, each of which is a first column and a width.
    """
    found: list[Panels] = []
    sources = []
    depth = rows // 2 if paired else rows
    halved = plan.scratch(PANEL_WIDTH * depth if paired and turned else 0)
    for first, count in strips or [(0, columns)]:
        found.append([])
        for left, width in runs(count, PANEL_WIDTH, LANES):
            panel = matrix(plan.shared(depth * whole_vectors(width)), depth, width, whole_vectors(width))
            found[-1].append((left, panel))
            sources.append((first + left, width, panel.start))
    for part, start, count in plan.split(len(sources), 4 * rows * columns / LANES):
        for left, width, target in sources[start : start + count]:
            if turned:
                source = matrix(w + left * rows, width, rows, rows)
                source = paired_columns(part, source, halved, depth) if paired else source
                part.call(transpose, source.start, depth, width, depth, target, whole_vectors(width))
            elif paired:
                paired_rows(part, matrix(w + left, rows, width, columns), target, whole_vectors(width))
            else:
                part.call(copy, w + left, columns, rows, width, target, whole_vectors(width), False)
    return found


def multiply_panels(
    part: Part, a: Matrix, panels: Panels, c: Address, stride: int, accumulate: bool = False, paired: bool = False
) -> None:
    for left, panel in panels:
        multiply(part, a, panel, Matrix(c + left, ((a.rows[0][0], stride),), panel.columns), accumulate, paired)
