"""AST mode: source passes that give every branch and loop one entry and one exit."""
