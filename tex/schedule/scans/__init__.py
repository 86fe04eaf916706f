"""Scans inside the loops of their readers, and scans in chunks."""
