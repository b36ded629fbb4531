"""A config's layers as a graph; and a network with its task, to and from an `.npw`."""
