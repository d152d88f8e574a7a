"""Strategies choose which schedules of one variant to try next. The default one learns a `CostModel`."""
