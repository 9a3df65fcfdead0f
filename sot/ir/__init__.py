"""What graphs are made of: special nodes, graphs as Python functions, and recorded plans."""
