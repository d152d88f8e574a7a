"""Loop IR to object code for processors, and the thread pool."""
