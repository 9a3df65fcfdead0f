"""Whole graphs: the executor with breaks forbidden, and with control flow on tensors as nodes."""
