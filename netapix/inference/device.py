"""Chooses where `netapix run` computes."""

from netapix.backends import get_backend
from netapix.nn.network import Network

WORTH_KERNELS = 3e8  # operations; NumPy is done with fewer before the compiled kernels have loaded


class DeviceChooser:
    """Moves a network off the reference backend: to the `device` if there is one, else once the work is worth it."""

    def __init__(self, network: Network, device: str | None, threads: int | None) -> None:
        self._network = network
        self._device = device
        self._threads = threads
        self._operations = sum(map(network.graph.operations, network.graph.layers))
        self._samples = 0.0
        self.expected_samples = 0

    def before_work(self, samples: float) -> None:
        self._samples += samples
        if self._network.device == "reference":
            is_worth_it = max(self._samples, self.expected_samples) * self._operations > WORTH_KERNELS
            self._network.move(get_backend(self._device or ("cpu" if is_worth_it else "reference"), self._threads))
