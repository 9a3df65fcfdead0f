"""What the tracer did with a program, as data, as text and as a page."""
