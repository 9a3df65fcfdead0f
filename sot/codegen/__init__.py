"""Turning a plan's kernels into fused loops, and those into machine code."""
