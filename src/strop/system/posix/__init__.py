"""What Linux and macOS do in their own way. Each module has a twin in `windows`, with the same functions."""
