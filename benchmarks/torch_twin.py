"""A netapix network again in PyTorch, as its users would write it, with the same weights."""

import functools

import torch
from torch.nn import functional

from netapix.config.parsing import read_config

ACTIVATIONS = {
    "linear": lambda x: x,
    "relu": functional.relu,
    "leaky": functional.leaky_relu,
    "logistic": torch.sigmoid,
    "th": torch.tanh,
    "softplus": functional.softplus,
    "gelu": functional.gelu,
    "relu6": functional.relu6,
    "channel_softmax": lambda x: functional.softmax(x, 1),
    "softmax": lambda x: functional.softmax(x.flatten(1), 1).reshape(x.shape),
}


def to_torch(array, channels_last=True):
    """An array as a tensor. Images and filters become [sample, channel, row, column]."""
    tensor = torch.from_numpy(array)
    if tensor.ndim != 4:
        return tensor
    return tensor.permute(0, 3, 1, 2).contiguous(
        memory_format=torch.channels_last if channels_last else torch.contiguous_format
    )


def from_torch(tensor):
    return (tensor.permute(0, 2, 3, 1) if tensor.ndim == 4 else tensor).detach().numpy()


class Twin:
    """A model in PyTorch. Without `channels_last`, images flatten as NCHW, which is faster but another function."""

    def __init__(self, model, channels_last=True, dtype=torch.float32):
        self.graph = model.network.graph
        self.loss_kind = model.loss
        self.channels_last = channels_last
        self.weights = {
            slot: to_torch(slot.parameter.numpy(), channels_last).to(dtype).requires_grad_(slot.parameter.requires_grad)
            for slot in self.graph.owner_by_slot()
        }

    def parameters(self):
        return [tensor for tensor in self.weights.values() if tensor.requires_grad]

    def __call__(self, x, training=True, logits=False):
        values = {self.graph.input: x}
        users = self.graph.consumers()
        for vertex, layer in self.graph.layers.items():
            weights = {role: self.weights[slot] for role, slot in vertex.slots.items()}
            y = self._layer(layer, weights, training, *(values[source] for source in vertex.sources))
            if layer.activation == "relu" and layer.activates:
                values[vertex] = y.relu_()
            else:
                values[vertex] = y if logits and vertex is self.graph.output else ACTIVATIONS[layer.activation](y)
            for source in set(vertex.sources):
                if users[source][-1] is vertex:
                    del values[source]
        return values[self.graph.output]

    def loss(self, x, target, training=True):
        kind, smoothing, *_ = self.loss_kind
        y = self(x, training, logits=kind in ("entropy", "binary"))
        if kind == "entropy":
            return functional.cross_entropy(y.flatten(1), target, label_smoothing=smoothing)
        return {
            "msqe": functional.mse_loss,
            "mae": functional.l1_loss,
            "binary": functional.binary_cross_entropy_with_logits,
        }[kind](y, target)

    def optimizer(self, settings, outputs, fused=True):
        options = {"lr": settings.learning_rate, "weight_decay": settings.penalties[1]}
        if settings.learning == "gradient":  # SGD on a sum over the batch
            factor = settings.batch * (1 if self.loss_kind.kind == "entropy" else outputs / 2)
            options = {"lr": options["lr"] * factor, "weight_decay": options["weight_decay"] / factor}
        if settings.learning == "rmsprop":
            return torch.optim.RMSprop(self.parameters(), momentum=settings.momentum, **options)
        if settings.learning == "adamw":
            return torch.optim.AdamW(
                self.parameters(), settings.learning_rate, weight_decay=settings.decay or 0.01, fused=fused
            )
        if settings.learning == "adam":
            return torch.optim.Adam(self.parameters(), fused=fused, **options)
        return torch.optim.SGD(self.parameters(), momentum=settings.momentum, fused=fused, **options)

    def _layer(self, layer, weights, training, x, *more_inputs):
        match layer.section:
            case "connected":
                flat = (x.permute(0, 2, 3, 1) if x.ndim == 4 and self.channels_last else x).flatten(1)
                return functional.linear(
                    flat, weights["weight"] if layer.transpose else weights["weight"].T, weights.get("bias")
                )
            case "convolutional":
                padding = tuple(side // 2 for side in layer.filter) if layer.padding == "same" else layer.padding
                return functional.conv2d(
                    x, weights["weight"], weights.get("bias"), layer.stride, padding, 1, layer.groups
                )
            case "maxpool":
                size = x.shape[2:] if layer.size == "global" else layer.size
                return functional.max_pool2d(x, size, layer.stride, layer.padding)
            case "avgpool":
                if layer.size == "global":
                    return functional.adaptive_avg_pool2d(x, 1)
                return functional.avg_pool2d(x, layer.size, layer.stride)
            case "batchnorm":
                return functional.batch_norm(
                    x, weights["mean"], weights["variance"], weights["gain"], weights["bias"], training
                )
            case "upsample":
                return functional.interpolate(x, scale_factor=layer.size, mode=layer.mode)
            case "normalize":  # of images
                return (x - weights["mean"][:, None, None]) / weights["std"][:, None, None]
            case "lstm":
                tensors = weights["weight1"].T, weights["hidden_weight1"].T, weights["bias1"], weights["hidden_bias1"]
                parameters = [tensor.contiguous() for tensor in tensors]
                zeros = x.new_zeros(1, len(x), layer.output)
                # With biases, one layer, no dropout, one direction, and the batch first.
                _, hidden, _ = torch.lstm(x, (zeros, zeros), parameters, True, 1, 0.0, training, False, True)
                return hidden[0]
            case "scale":
                return x * weights["gain"]
            case "table":  # of numbers without gaps
                fills = ((x[:, None] - weights["edges"]) * weights["slopes"] - 0.5).clip(-0.5, 0.5)
                return torch.cat([x / (1 + x * x / 9).sqrt(), x.isnan() * weights["gaps"], fills.flatten(1)], 1)
            case "add":
                return functools.reduce(torch.add, more_inputs, x)
            case "concat":
                return torch.cat([x, *more_inputs], 1)
        raise NotImplementedError(f"the twin has no [{layer.section}]")


class PublishedTwin(Twin):
    """A `[pretrained]` under a last layer, as transformers has it, with its own fused attention."""

    def __init__(self, name, model):
        from benchmarks.torch_models import Published

        self.body = Published(name)
        self.loss_kind = model.loss
        self.head = torch.nn.Linear(model.network.graph.output.sources[0].size, model.network.graph.output.size)
        self.weights = {}

    def parameters(self):
        return [*self.body.parameters(), *self.head.parameters()]

    def __call__(self, x, training=True, logits=False):
        y = self.head(self.body.features(x.permute(0, 2, 3, 1)))
        return y if logits else y.softmax(1)


def twin_of(path, model, channels_last):
    first = read_config(path).entries[0].content
    return PublishedTwin(first.model, model) if first.section == "pretrained" else Twin(model, channels_last)
