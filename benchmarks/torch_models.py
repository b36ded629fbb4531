"""Published models in PyTorch, on our images: pixels from 0 to 1, with their channels last."""

import json
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

# The mean and the deviation that pixels are normalised with.
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
VIT = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
TIMM_NAMES = {
    "resnet18": {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]},
    "resnet50": {"layer_type": "bottleneck"},
}


def from_timm(name, architecture):
    """timm needs torchvision, so its weights go into transformers' ResNet, which is the same network."""
    model = transformers.ResNetForImageClassification(
        transformers.ResNetConfig(num_labels=1000, **TIMM_NAMES[architecture])
    )
    state = {}
    for key, tensor in load_file(hf_hub_download(name, "model.safetensors")).items():
        *path, role = key.split(".")
        kind = "convolution" if path[-1].startswith("conv") or path[-1] == "0" else "normalization"
        if len(path) == 1:
            prefix = "classifier.1" if path == ["fc"] else f"resnet.embedder.embedder.{kind}"
        else:
            unit = "shortcut" if path[2] == "downsample" else f"layer.{int(path[2][-1]) - 1}"
            prefix = f"resnet.encoder.stages.{int(path[0][-1]) - 1}.layers.{path[1]}.{unit}.{kind}"
        state[f"{prefix}.{role}"] = tensor
    model.load_state_dict(state)
    return model


class Published(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        path = Path(name, "config.json")
        settings = json.loads((path if path.exists() else Path(hf_hub_download(name, "config.json"))).read_text())
        self.kind = settings.get("model_type", "resnet")
        if "architecture" in settings:
            self.model = from_timm(name, settings["architecture"])
        else:
            self.model = getattr(transformers, settings["architectures"][0]).from_pretrained(name)
        self.mean, self.std = torch.tensor(VIT if self.kind == "vit" else IMAGENET)

    def _call(self, model, x):
        options = {"interpolate_pos_encoding": True} if self.kind == "vit" else {}
        return model(((x - self.mean) / self.std).permute(0, 3, 1, 2), **options)

    def features(self, x):
        result = self._call(self.model.base_model, x)
        return result.pooler_output.flatten(1) if self.kind == "resnet" else result.last_hidden_state[:, 0]

    def logits(self, x):
        return getattr(self._call(self.model, x), "logits", None)
