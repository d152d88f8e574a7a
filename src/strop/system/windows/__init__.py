"""What Windows does in its own way. `files`, `memory` and `processes` have twins in `posix`."""
