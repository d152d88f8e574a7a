"""The host's operating system. No other package calls or detects it."""
