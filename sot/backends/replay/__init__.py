"""The replay layer and its drivers. `docs/replay.md` gives the tour."""
