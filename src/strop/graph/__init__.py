"""The graph, its passes, and its fusion into kernels and tasks."""
