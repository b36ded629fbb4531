"""Chooses the backend on which `netapix run` computes."""

from netapix.backends import get_backend
from netapix.nn.network import Network

MIN_OPERATIONS_FOR_KERNELS = 3e8  # NumPy finishes fewer before the compiled kernels would have loaded


class DeviceChooser:
    """Moves a network off the reference backend: at once if a `device` is named, else when the work is worth it."""

    def __init__(self, network: Network, device: str | None, threads: int | None) -> None:
        self._network = network
        self._device = device
        self._threads = threads
        self._operations_per_sample = sum(map(network.graph.operations, network.graph.layers))
        self._samples_so_far = 0.0
        self.expected_samples = 0  # in the whole job, as far as the caller knows

    def before_work(self, samples: float) -> None:
        """The `Predictor`'s hook, which it calls before each piece of work."""
        self._samples_so_far += samples
        if self._network.device != "reference":
            return
        operations = max(self._samples_so_far, self.expected_samples) * self._operations_per_sample
        default = "cpu" if operations > MIN_OPERATIONS_FOR_KERNELS else "reference"
        self._network.move(get_backend(self._device or default, self._threads))
