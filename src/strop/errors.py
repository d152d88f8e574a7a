"""The errors that Strop raises. Each message names a cause and a remedy."""


class StropError(Exception):
    """The base of every error that Strop raises on purpose."""


class InputError(StropError):
    """A file, option or array that the caller gave cannot be used. The CLI exits with status 2."""


class ModelError(InputError):
    """A model cannot be read, or is not valid."""


class UnsupportedError(ModelError):
    """A valid model uses an operator, attribute or type that Strop lacks."""


class ShapeError(InputError):
    """A shape is unbound, or does not fit where it is used."""


class DatabaseError(StropError):
    """The tuning database cannot be read or written."""


class NotTunedError(StropError):
    """A strict compilation met a task with no verified trial on this device."""
