"""A sparse auto-encoder on L-BFGS. Its images are overlaid bars, and its filters find the single bars again."""

import numpy as np
from matplotlib.figure import Figure

import netapix as nx
from netapix import functional as F
from netapix import nn, optim


def main(iterations=300, picture="filters.png"):
    rows, columns = np.random.default_rng(0).random((2, 2000, 8)) < 0.125
    x = nx.Tensor((rows[:, :, None] | columns[:, None, :]).reshape(-1, 64))

    encoder = (nn.Input(64) >> nn.Connected(16, "logistic")).create(seed=0)
    net = (encoder >> nn.Sparsity(rho=0.125, weight=0.5) >> encoder.transposed("logistic")).create(seed=1)

    def loss():
        decoded, penalty = net.with_penalty(x)
        return F.reconstruction(decoded, x) + penalty

    optim.LBFGS(net.parameters(), weight_decay=1e-3).minimize(loss, iterations)

    figure = Figure((8, 2.2), layout="constrained")
    filters = encoder.parameters()[0].numpy().T.reshape(16, 8, 8)
    for axes, weights in zip(figure.subplots(2, 8).flat, filters, strict=True):
        axes.imshow(weights, cmap="gray")
        axes.axis("off")
    figure.savefig(picture)
    return F.mse(net.predict(x), x).item()


if __name__ == "__main__":
    print(f"Mean squared error: {main():.4f}. The filters are in filters.png.")
