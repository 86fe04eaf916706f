"""Scans at the root, inside the loops of their readers, and in chunks."""
