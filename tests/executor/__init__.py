"""A course in what the tracer does, from arithmetic to generators. `course.py` has the notation."""
