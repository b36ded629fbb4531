"""Builds a config into a graph, and saves and loads a network with its task as an `.npw`."""
