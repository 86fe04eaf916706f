"""What only a GPU has: the layouts of its buffers, and its copies, products and waits."""
