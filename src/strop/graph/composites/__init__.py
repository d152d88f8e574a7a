"""Operators that are made of several others. Each is a function that adds plain nodes to a `GraphBuilder`.

Passes recognise these forms and fuse them, so every front end and every exporter's spelling reaches the same kernels.
"""
