"""What a model's inputs and outputs mean. Each kind has one file or folder, and registers itself when it is imported.

An input owns its reading, its fitted schema and its stored form. A target also owns its loss, its metrics, its answers
and its pictures. Nothing outside this package needs to ask which kind it has.
"""

from netapix.features import array, classes, image, image_target, labels, mask, numbers, series, table, text

__all__ = ["array", "classes", "image", "image_target", "labels", "mask", "numbers", "series", "table", "text"]
