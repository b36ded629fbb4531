"""A recursive auto-encoder. It keeps merging the two neighbours that it can best rebuild, so each sentence gets a
tree of its own, which no static config could express.
"""

import numpy as np

import netapix as nx
from netapix import nn, optim

SIZE = 12
PHRASES = [["the", "cat"], ["a", "small", "dog"], ["sat", "down"], ["ran", "off"], ["at", "night"]]


class RecursiveAutoencoder(nn.Module):
    def __init__(self):
        self.encode = (nn.Input(2 * SIZE) >> nn.Connected(SIZE, "tanh")).create(seed=0)
        self.decode = (nn.Input(SIZE) >> nn.Connected(2 * SIZE)).create(seed=1)

    def forward(self, vectors, words):
        """The summed error of the merges, and the tree."""
        nodes = list(vectors)
        trees = list(words)
        total = 0
        while len(nodes) > 1:
            pairs = nx.concatenate([nx.stack(nodes[:-1]), nx.stack(nodes[1:])], axis=1)
            parents = self.encode(pairs)
            parents = parents / (parents**2).sum(1, keepdims=True).sqrt()  # or shrinking would pass for learning
            errors = ((self.decode(parents) - pairs) ** 2).sum(1)
            best = int(errors.numpy().argmin())
            nodes[best : best + 2] = [parents[best]]
            trees[best : best + 2] = [f"({trees[best]} {trees[best + 1]})"]
            total = total + errors[best]
        return total, trees[0]


def main(steps=1500):
    generator = np.random.default_rng(0)
    net = RecursiveAutoencoder()
    errors = []
    embedding = {word: generator.normal(0, SIZE**-0.5, SIZE) for phrase in PHRASES for word in phrase}
    optimizer = optim.Adam(net.parameters(), 0.01)
    for step in range(steps):
        words = [word for index in generator.permutation(5)[: generator.integers(2, 4)] for word in PHRASES[index]]
        error, tree = net(nx.Tensor([embedding[word].tolist() for word in words]), words)
        optimizer.zero_grad()
        error.backward()
        optimizer.step()
        errors.append(error.item() / (len(words) - 1))
        if step >= steps - 3:
            print(tree)
    return np.mean(errors[:10]), np.mean(errors[-50:])


if __name__ == "__main__":
    print("The error of a merge fell from {:.2f} to {:.2f}.".format(*main()))
