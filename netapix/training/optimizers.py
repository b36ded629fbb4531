"""Creates the optimizer that a config names, except L-BFGS, which `full_batch.py` runs."""

from collections.abc import Sequence

from netapix import optim
from netapix.autograd.tensor import Tensor
from netapix.config.settings import Settings

DEFAULT_ADAMW_DECAY = 0.01  # as in PyTorch


def create_optimizer(settings: Settings, parameters: Sequence[Tensor]) -> optim.Optimizer:
    l1, l2 = settings.penalties
    rate = settings.learning_rate
    clip = settings.clip or None
    if settings.learning == "adamw":
        decay = DEFAULT_ADAMW_DECAY if settings.decay is None else settings.decay
        return optim.AdamW(parameters, rate, weight_decay=decay, l1=l1, l2=l2, clip=clip)
    if settings.learning == "adam":
        return optim.Adam(parameters, rate, weight_decay=l2, l1=l1, clip=clip)
    with_momentum = {"sgd": optim.SGD, "rmsprop": optim.RMSProp, "gradient": optim.Gradient}
    optimizer_class = with_momentum[settings.learning]
    return optimizer_class(parameters, rate, momentum=settings.momentum, weight_decay=l2, l1=l1, clip=clip)
