"""Regression on a sine, with a network composed by `>>`."""

import numpy as np

import netapix as nx
from netapix import nn


def main(epochs=200):
    x = np.linspace(-np.pi, np.pi, 500)[:, None]
    x_train, y_train, x_test, y_test = nx.split_train_test(x, np.sin(x), 0.7)
    template = nn.Input(1) >> nn.Connected(32, "tanh") >> nn.Connected(1)
    model = nx.train(template, (x_train, y_train), epochs=epochs, learning="adam", eta=0.03, schedule="cosine")
    return np.abs(model.predict(x_test) - y_test).mean()


if __name__ == "__main__":
    print(f"Mean error: {main():.4f}")
