"""The one-dimensional transforms of Winograd's convolution (Lavin and Gray, 2016), at six points.

A filter `g` slides over 6 values `d` as Aᵀ[(G·g) ⊙ (Bᵀ·d)]. That takes 6 products, and gives `tile_size` = 4, 3 or 2
outputs for a filter of 3, 4 or 5 taps, where a direct convolution takes 12, 12 or 10. The backward pass is the same
formula read from right to left, with A and B.

The points are 0, ±2/3, ±3/2 and infinity. The customary ±1 and ±2 cost as much and round several times worse.
"""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from netapix.backends.cpu.compiler.simd import Vector, inline
from netapix.backends.types import Array

PATCH_SIZE = 6
POINT_COUNT = PATCH_SIZE * PATCH_SIZE  # in two dimensions

# The points are ±P and ±Q. The transforms below rely on P·Q = 1.
P = 2 / 3
Q = 3 / 2
P2 = P * P
Q2 = Q * Q
# G is A with each point's row divided by its Lagrange denominator.
G_SCALE_P = 1 / (2 * P2 * (P2 - Q2))
G_SCALE_Q = 1 / (2 * Q2 * (Q2 - P2))

Vectors: TypeAlias = tuple[Vector, ...]


def filter_transform_matrix(kernel_size: int) -> Array:
    """G ⊗ G, the two-dimensional transform of a filter, as [point][tap]."""
    points = np.array([0, P, -P, Q, -Q])
    differences = points[:, None] - points
    np.fill_diagonal(differences, 1)  # a point's difference from itself is left out of the product
    lagrange_denominators = differences.prod(axis=1)
    finite_rows = points[:, None] ** np.arange(kernel_size) / lagrange_denominators[:, None]
    infinity_row = np.eye(kernel_size)[-1]
    g = np.vstack([finite_rows, infinity_row])
    return np.kron(g, g).astype(np.float32)


@inline
def apply_bt(d: Vectors) -> Vectors:
    """Bᵀ·d: six inputs to six points."""
    p_even = d[4] - Q2 * d[2]
    p_odd = d[3] - Q2 * d[1]
    q_even = d[4] - P2 * d[2]
    q_odd = d[3] - P2 * d[1]
    at_zero = d[0] + d[4] - (P2 + Q2) * d[2]
    at_infinity = d[1] + d[5] - (P2 + Q2) * d[3]
    return at_zero, p_even + P * p_odd, p_even - P * p_odd, q_even + Q * q_odd, q_even - Q * q_odd, at_infinity


@inline
def apply_b(v: Vectors) -> Vectors:
    """B·v: the gradient of `apply_bt`."""
    p_even = v[1] + v[2]
    p_odd = v[1] - v[2]
    q_even = v[3] + v[4]
    q_odd = v[3] - v[4]
    return (
        v[0],
        v[5] - Q * p_odd - P * q_odd,
        -(P2 + Q2) * v[0] - Q2 * p_even - P2 * q_even,
        P * p_odd + Q * q_odd - (P2 + Q2) * v[5],
        v[0] + p_even + q_even,
        v[5],
    )


@inline
def apply_at(m: Vectors, tile_size: int) -> Vectors:
    """Aᵀ·m: six points to four outputs. Only the first `tile_size` are valid.

    m[5], the point at infinity, contributes only to the last valid output.
    """
    p_even = m[1] + m[2]
    p_odd = m[1] - m[2]
    q_even = m[3] + m[4]
    q_odd = m[3] - m[4]
    second = P * p_odd + Q * q_odd
    third = P2 * p_even + Q2 * q_even
    if tile_size == 2:
        second += m[5]
    if tile_size == 3:
        third += m[5]
    return m[0] + p_even + q_even, second, third, m[5] + P2 * P * p_odd + Q2 * Q * q_odd


@inline
def apply_a(y: Vectors, tile_size: int) -> Vectors:
    """A·y: the gradient of `apply_at`."""
    if tile_size == 2:
        return y[0], y[0] + P * y[1], y[0] - P * y[1], y[0] + Q * y[1], y[0] - Q * y[1], y[1]
    p_even = y[0] + P2 * y[2]
    p_odd = y[1] + P2 * y[3]
    q_even = y[0] + Q2 * y[2]
    q_odd = y[1] + Q2 * y[3]
    if tile_size == 3:
        return y[0], p_even + P * y[1], p_even - P * y[1], q_even + Q * y[1], q_even - Q * y[1], y[2]
    return y[0], p_even + P * p_odd, p_even - P * p_odd, q_even + Q * q_odd, q_even - Q * q_odd, y[3]


@inline
def _scale_points(v: Vectors) -> Vectors:
    return v[0], G_SCALE_P * v[1], G_SCALE_P * v[2], G_SCALE_Q * v[3], G_SCALE_Q * v[4], v[5]


@inline
def apply_g(g: Vectors) -> Vectors:
    """G·g: three taps to six points. G is A for three values, with scaled rows. `g[3]` is ignored."""
    return _scale_points(apply_a(g, 3))


@inline
def apply_gt(u: Vectors) -> Vectors:
    """Gᵀ·u: the gradient of `apply_g`. Only the first three results are valid."""
    return apply_at(_scale_points(u), 3)
