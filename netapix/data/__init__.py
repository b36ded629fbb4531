"""DATA in any of its forms, as rows of float32 that a network can be fed from."""
