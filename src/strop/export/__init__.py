"""Compiled models as C libraries, and the C compilers that link them."""
