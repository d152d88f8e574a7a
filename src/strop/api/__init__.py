"""The functions behind `strop.__all__`."""
