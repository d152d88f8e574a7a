"""Custom operators: the language that they are written in, and tracing them into the graph."""
