"""The loop that joins search, measurement and records, within a budget."""
