"""Plans, their launches on buffers, and the threads that run them."""
