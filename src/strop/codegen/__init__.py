"""Loop IR to machine code, and the thread pool."""
