"""What the commands do besides training: converters, answers, evaluation, plots, data sets and export."""
