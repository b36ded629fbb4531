"""Time series: sliding windows over a table in time order as the input, and the next steps as the target."""

from netapix.features.series import forecast, input

__all__ = ["forecast", "input"]
