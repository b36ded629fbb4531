"""A convolutional network that tells the direction of stripes, trained by a hand-written Adam loop."""

import numpy as np

import netapix as nx
from netapix import functional as F
from netapix import nn


def stripes(count, generator):
    labels = generator.integers(4, size=count)
    y, x = np.mgrid[:16, :16]
    angles = (labels * np.pi / 4)[:, None, None]
    phases = generator.uniform(0, 7, (count, 1, 1))
    images = np.sin(x * np.cos(angles) + y * np.sin(angles) + phases) + generator.normal(0, 1.5, (count, 16, 16))
    return images[..., None].astype(np.float32), labels


def main(epochs=8):
    x, y, x_test, y_test = nx.split_train_test(*stripes(2000, np.random.default_rng(0)), 0.8)
    stage = nn.Convolutional(16, 3, "relu", padding="same") >> nn.MaxPool()
    net = (nn.Input(16, 16, 1) >> stage >> stage >> nn.Connected(4)).create(seed=0)
    means = [np.zeros(weight.shape) for weight in net.parameters()]
    squares = [np.zeros(weight.shape) for weight in net.parameters()]

    step = 0
    for epoch in range(epochs):
        for images, labels in nx.batches(x, y, size=32, seed=epoch):
            net.zero_grad()
            F.softmax_cross_entropy(net(images), labels).backward()
            step += 1
            for weight, mean, square in zip(net.parameters(), means, squares, strict=True):
                gradient = weight.grad.numpy()
                mean += 0.1 * (gradient - mean)
                square += 0.001 * (gradient**2 - square)
                with nx.no_grad():
                    weight -= 0.003 * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
    return np.mean(net.predict(x_test).argmax(1) == y_test)


if __name__ == "__main__":
    print(f"Test accuracy: {main():.1%}")
