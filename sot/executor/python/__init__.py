"""What Python's own objects do: attributes, containers, operators, iterators and builtins."""
