"""What samples have shown of a model's activations. It is stored with a plan, so that compiling needs no samples.

It holds statistics only: ranges, means and correlations. Arrays are bytes, in row-major and little-endian order.
"""

from collections.abc import Container

from msgspec import Struct
from msgspec.structs import replace


class Grid(Struct, frozen=True):
    """How a tensor is rounded to uint8: `real = (integer - zero) * step`."""

    steps: bytes  # float32, one for each channel
    zero: int


class SiteCalibration(Struct, frozen=True, omit_defaults=True):
    """What is known of one product's input. A *term* is one weight of an output channel, and the input that it meets.

    The statistics go by group and term. They are empty where the samples gave too few rows to tell.
    """

    grids: tuple[int, ...]  # the number of the grid of each of the input's roots
    means: bytes = b""  # float16, in steps
    spreads: bytes = b""  # float16, in steps: the standard deviations
    loadings: bytes = b""  # int8, in 127ths: each term's correlation with a few factors, which the terms share


class InputBand(Struct, frozen=True):
    """The values that one sample of an input may have, for the grids to suit it."""

    input: int  # its number among the graph's inputs
    low: float
    high: float
    least_peak: float  # that its largest magnitude must reach


class Calibration(Struct, frozen=True, omit_defaults=True):
    sites: dict[str, SiteCalibration] = {}  # those that can have the precision `int8_calibrated`
    grids: tuple[Grid, ...] = ()
    bands: tuple[InputBand, ...] = ()

    def only(self, sites: Container[str]) -> "Calibration":
        """Return as much as these sites need."""
        kept = {site: entry for site, entry in self.sites.items() if site in sites}
        return replace(self, sites=kept) if kept else Calibration()
