"""The ways to run a plan: on the host, as a CUDA graph, or through another compiler."""
