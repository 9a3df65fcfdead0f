"""Saving a whole graph as PyTorch's own `.pt2` file, and loading one."""

from dy2st.saving.files import load, save

__all__ = ["load", "save"]
