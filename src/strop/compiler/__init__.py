"""A graph and records to a plan; a plan to packed weights, an arena and code."""
