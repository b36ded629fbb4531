"""Chooses the backend on which `netapix run` computes."""

from netapix.backends import get_backend
from netapix.nn.network import Network

MIN_FLOPS_FOR_KERNELS = 3e8  # below this, NumPy is done before the compiled kernels would have loaded


class DeviceChooser:
    """Moves a network off the NumPy `reference` backend: at once if a `device` is named, else for enough FLOPs.

    A network of integer products always moves. NumPy would answer in float32, so that a small job and a large one would
    disagree about the same input.
    """

    def __init__(self, network: Network, device: str | None, threads: int | None) -> None:
        self._network = network
        self._device = device
        self._threads = threads
        self._flops_per_sample = sum(network.graph.forward_flops().values())
        self._samples_so_far = 0.0
        self.expected_samples = 0  # the caller's estimate of the total number of samples

    def before_work(self, samples: float) -> None:
        """Count the `samples` that are about to run, and move the network if that is due. `Predictor` calls this."""
        self._samples_so_far += samples
        if self._network.device != "reference":
            return
        flops = max(self._samples_so_far, self.expected_samples) * self._flops_per_sample
        needs_kernels = flops > MIN_FLOPS_FOR_KERNELS or self._multiplies_integers()
        default = "cpu" if needs_kernels else "reference"
        self._network.move(get_backend(self._device or default, self._threads))

    def _multiplies_integers(self) -> bool:
        network = self._network
        return bool(network.quantizable_vertices) and get_backend("cpu").has_integer_products(network.precision)
