"""`Tensor`, the backward walk, and each op's forward and backward side by side."""
