"""Inductor as a second tier: it compiles a replay's kernels elsewhere, and must beat the replay."""
