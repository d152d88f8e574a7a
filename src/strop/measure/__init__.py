"""Build, verify and time candidates, in processes that may crash without harm."""
