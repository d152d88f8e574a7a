"""The register tile behind every product: direct and Winograd convolution, matrix products and attention.

A tile is some rows (pixels) by some vectors of columns (output channels), summed in registers. The weights are packed
as panels, each as wide as a tile. A step is one position along the depth of the sum:

    for step in range(depth):
        for row in rows:
            sums[row] += broadcast(inputs[row][step]) * panel[step]

The multiplication is the target's dot instruction for the operands' types, from `targets/dots.py`. One that has several
products takes as many steps at once. Their inputs are broadcast together, as one word, and the panel keeps their
weights side by side.

If the instruction can pick a lane, nothing is broadcast. Each register of inputs holds several steps of a row, and the
panel passes by them one vector at a time:

    for steps in range(0, depth, lanes):
        held = [inputs[row][steps : steps + lanes] for row in rows]
        for lane in range(lanes):
            for vector in vectors:
                for row in rows:
                    sums[row][vector] += held[row][lane] * panel[steps + lane][vector]

Some instructions need their inputs converted, or two rows side by side. `../tile_inputs.py` does that.

Wherever `dot` is left out, it is the target's instruction for float32.
"""

from strop.templates.register_tile.blocks import Blocks, block_sizes
from strop.templates.register_tile.choice import (
    ENOUGH_ROWS,
    RegisterTile,
    dividing_tiles,
    holds_inputs,
    narrowest_first,
    register_tiles,
    tiles_for_threads,
)
from strop.templates.register_tile.estimate import product_cycles, product_traits, tile_counts, uneven_panels
from strop.templates.register_tile.halves import HALVES, HalvedSums, halved_panels
from strop.templates.register_tile.panels import Panels, input_offset, line_elements, stacked_matrices
from strop.templates.register_tile.prefetches import PrefetchRange, PrefetchRows, PrefetchSlot, prefetch_streams
from strop.templates.register_tile.sums import Sums

__all__ = [
    "ENOUGH_ROWS",
    "HALVES",
    "Blocks",
    "HalvedSums",
    "Panels",
    "PrefetchRange",
    "PrefetchRows",
    "PrefetchSlot",
    "RegisterTile",
    "Sums",
    "block_sizes",
    "dividing_tiles",
    "halved_panels",
    "holds_inputs",
    "input_offset",
    "line_elements",
    "narrowest_first",
    "prefetch_streams",
    "product_cycles",
    "product_traits",
    "register_tiles",
    "stacked_matrices",
    "tile_counts",
    "tiles_for_threads",
    "uneven_panels",
]
