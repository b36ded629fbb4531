"""A stack in which every second layer is one and the same module. It learns to tell two spirals apart."""

import numpy as np

import netapix as nx
from netapix import nn


def main(epochs=150):
    labels = np.arange(600) % 2
    turns = np.linspace(1, 9, 600)
    points = np.stack([np.cos(turns + np.pi * labels), np.sin(turns + np.pi * labels)], axis=1) * turns[:, None] / 5

    fresh = nn.Connected(24, "gelu")  # a template: new weights at each place
    shared = (nn.Input(24) >> fresh).create(seed=1)  # a module: the same weights at each place
    stack = nn.Input(2)
    for _ in range(3):
        stack = stack >> fresh >> shared
    net = (stack >> nn.Connected(2, "softmax")).create(seed=0)
    print(net)

    nx.train(net, (points, labels), epochs=epochs, learning="adam", eta=0.01, schedule="onecycle", validation=0)
    return np.mean(net.predict(points).argmax(1) == labels)


if __name__ == "__main__":
    print(f"Accuracy: {main():.1%}")
