"""The checks behind `tools/gpu_check`: what only a real GPU can confirm about CUDA graphs."""
