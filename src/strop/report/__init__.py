"""What Strop shows people: comparisons with other engines, and their tables."""
