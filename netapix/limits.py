"""How large things may be. Each limit is far above real use, and is checked before anything is allocated."""

from netapix.errors import ConfigError
from netapix.machine import usable_memory

CONFIG_BYTES = 2**20
LAYERS = 10_000  # in a network, once its blocks are expanded
NESTING = 32  # depth of blocks within blocks, and of wrapper folders around a data set
TENSOR_VALUES = 2**30  # in one layer's weights, or in one sample at any layer
PADDING = 1024  # pixels; it also limits a stride
IMAGE_PIXELS = 250_000_000
UPLOAD_PIXELS = 64_000_000  # of an image in a request; a small file can unpack to gigabytes
LARGEST_FLOAT = 3e38  # a little under what float32 holds
CLASSES = 100_000
DESCRIPTION_BYTES = 64 * 2**20  # of the JSON in a weights file or beside data


def require_memory(size: float, subject: str, remedy: str) -> None:
    """Raise ConfigError if `size` bytes are more than this process may use. `subject` says what needs them."""
    usable = usable_memory()
    if size > usable:
        raise ConfigError(
            f"{subject} needs about {size / 2**30:,.1f} GiB of memory, and there are {usable / 2**30:,.1f}; {remedy}"
        )
