"""What no hardware can do. A shorter time than this comes from a broken clock, and is no measurement."""

_PROCESSOR_CALL = 3e-9  # seconds; reading the clock alone takes several times as long
_GPU_DISPATCH = 1e-7  # seconds; an empty kernel takes about a microsecond
_MOST_FLOPS = 1e15  # a second; about ten times the float32 rate of the fastest GPU


def least_seconds(is_gpu: bool, flops: int = 0) -> float:
    """The shortest plausible time for one call of a kernel with that many operations."""
    overhead = _GPU_DISPATCH if is_gpu else _PROCESSOR_CALL
    return max(overhead, flops / _MOST_FLOPS)
