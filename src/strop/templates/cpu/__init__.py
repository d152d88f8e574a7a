"""Templates for processors, and the aids that only they use."""
