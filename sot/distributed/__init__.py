"""Lowering of graphs on DTensors to local kernels and collectives.

`sot.distributed.program` is the way in. It imports DTensor, so this file does not import it.
"""
