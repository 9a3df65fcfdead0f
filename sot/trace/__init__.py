"""What a run records (sources, guards, graph, journal), and the segment code made from it."""
