"""A table in time order, of which each sample is a window; and the forecast that follows from one."""

from netapix.features.series import forecast, input

__all__ = ["forecast", "input"]
