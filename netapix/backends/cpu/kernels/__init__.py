"""Each family of kernels, beside the plans that tile it and share it among threads."""
