"""A PanGu-Alpha style language model, on one process or many. See docs/distributed.md."""
