"""The recipe that `init` writes for photos, as a PyTorch user would script it: DATA SIDE NEW_PHOTO."""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import AutoModel

MEAN = torch.tensor([0.485, 0.456, 0.406])
STD = torch.tensor([0.229, 0.224, 0.225])


@torch.inference_mode()
def features(model, paths, side):
    parts = []
    for start in range(0, len(paths), 16):
        photos = [ImageOps.fit(Image.open(path).convert("RGB"), (side, side)) for path in paths[start : start + 16]]
        pixels = (torch.from_numpy(np.stack(photos)) / 255 - MEAN) / STD
        tokens = model(pixels.permute(0, 3, 1, 2)).last_hidden_state
        parts.append(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))
    return torch.cat(parts)


def main(data, side, photo):
    paths = sorted(Path(data).glob("*/*"))
    classes, labels = np.unique([path.parent.name for path in paths], return_inverse=True)
    model = AutoModel.from_pretrained("facebook/dinov2-small", local_files_only=True).eval()
    x = features(model, paths, int(side)).clone()
    y = torch.from_numpy(labels)
    head = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(x.shape[1], len(classes)))
    optimizer = torch.optim.AdamW(head.parameters(), 0.003)
    for _ in range(400):
        rows = torch.randint(len(x), [32])
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(head(x[rows]), y[rows]).backward()
        optimizer.step()
    print(classes[head.eval()(features(model, [photo], int(side)).clone()).argmax()])


if __name__ == "__main__":
    main(*sys.argv[1:])
