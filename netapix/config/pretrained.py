"""The `[pretrained]` section. Building a graph replaces it with the layers of the model that it names."""

from typing import ClassVar

from netapix.autograd.tensor import Tensor
from netapix.errors import ConfigError
from netapix.nn.keys import Integer, Text, key
from netapix.nn.layer import Context, Layer, activation_key, layer


@layer
class Pretrained(Layer):
    """A published network, as ordinary layers with its weights.

    A model of images takes pixels from 0 to 1 and normalises them itself. A text encoder takes the columns of text.
    If it has a `name`, later layers can take from its inner ones, as in `from=body.stage2`.
    """

    section: ClassVar[str] = "pretrained"

    model: str = key(Text(), "A Hugging Face name, a folder with the same files, an `.onnx` or an `.npw`.")
    end: str = key(
        Text(),
        "The inner layer to end at. `features` is the vector before the classifier, "
        "and `logits` the classifier's output. "
        "A ResNet also has `stem` and `stage1` to `stage4`. A transformer has `block1` and so on, `tokens`, `map` (the "
        "patches as an image) and `token_and_mean` (the class token beside the patches' mean). A text encoder's "
        "`features` follow its own pooling; it also has `block1` and so on, `tokens`, `mean`, `max` and `cls`.",
        "features",
    )
    unfreeze: int = key(
        Integer(0), "Train only this many of its last blocks. Unless it is 0, it overrules `frozen`.", 0
    )
    activation: str = activation_key()

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        raise ConfigError("[pretrained] belongs in a config")
