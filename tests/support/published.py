"""A very small ResNet with random weights, in the files that timm would publish."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy


def small_resnet(folder="tiny", architecture="resnet10"):
    generator = np.random.default_rng(0)
    state = {}

    def unit(convolution, norm, inputs, outputs, side):
        state[f"{convolution}.weight"] = generator.normal(0, (2 / inputs) ** 0.5 / side, (outputs, inputs, side, side))
        for role, centre in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            state[f"{norm}.{role}"] = centre + generator.uniform(-0.2, 0.2, outputs)

    unit("conv1", "bn1", 3, 8, 7)
    for stage, (inputs, outputs) in enumerate([(8, 8), (8, 12), (12, 16)], 1):
        unit(f"layer{stage}.0.conv1", f"layer{stage}.0.bn1", inputs, outputs, 3)
        unit(f"layer{stage}.0.conv2", f"layer{stage}.0.bn2", outputs, outputs, 3)
        if stage > 1:
            unit(f"layer{stage}.0.downsample.0", f"layer{stage}.0.downsample.1", inputs, outputs, 1)
    state |= {"fc.weight": generator.normal(size=(3, 16)), "fc.bias": np.zeros(3)}
    Path(folder).mkdir(parents=True)
    safetensors.numpy.save_file(
        {name: array.astype("f4") for name, array in state.items()}, f"{folder}/model.safetensors"
    )
    settings = {
        "architecture": architecture,
        "label_names": ["crane", "ant", "crane"],
        "pretrained_cfg": {"input_size": [3, 32, 32]},
    }
    Path(folder, "config.json").write_text(json.dumps(settings))
    return folder
