"""The colours of a mask's classes. This module does not import matplotlib, so that prediction starts quickly."""

import numpy as np

from netapix.backends.types import Array

# Bright ones, which show on any photo.
_PALETTE = ("ff2d2d", "00c2ff", "ffd500", "2bdc5a", "d05bff", "ff8a00", "00e0c6", "ff7ac0", "5b6bff", "a8d400")
TINT_OPACITY = 0.6


def class_colour(index: int) -> Array:
    """A class's RGB colour, from 0 to 1."""
    return np.frombuffer(bytes.fromhex(_PALETTE[index % len(_PALETTE)]), np.uint8) / 255


def overlay(image: Array, classes: Array, background: int) -> Array:
    """The image with each class but the background tinted. Pixels to ignore, which are -1, turn nearly white."""
    classes = classes[..., 0].astype(int)
    # The background is never tinted, so it uses up no colour.
    colours = [class_colour(index - 1 if index > background else index) for index in range(classes.max() + 1)]
    white = np.ones(3)
    tints = np.array([*colours, white])  # white is last, where the index -1 finds it
    if image.shape[2] != 3:
        image = image.mean(axis=2, keepdims=True)
    pixels = np.broadcast_to(image, (*classes.shape, 3))
    tinted = (1 - TINT_OPACITY) * pixels + TINT_OPACITY * tints[classes]
    return np.where((classes == background)[..., None], pixels, tinted)
