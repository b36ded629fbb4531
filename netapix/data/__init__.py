"""DATA in any of its forms, as rows that a network can be fed from."""
