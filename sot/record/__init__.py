"""Watching one real run of a graph: its key, its tape, and its place in autograd."""
