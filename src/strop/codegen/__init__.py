"""The back ends, `cpu` and `gpu`. `interface` says what a back end does, and `back_ends` finds that of a target."""
