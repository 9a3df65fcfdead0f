"""Optimise a hot plan: simplify it, then fuse its kernels into loops that are compiled from C."""
