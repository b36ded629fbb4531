"""Each form of a command's DATA argument as a source of samples, like a PyTorch `Dataset`."""
