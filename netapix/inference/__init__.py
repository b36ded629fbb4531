"""Predictions from a trained network. Every command, route and Python call goes through `Predictor`."""
