"""The search for the fastest mixture of precisions that keeps a model within the user's tolerance."""
