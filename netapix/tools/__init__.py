"""The original's converters, and the plot of a training log."""
