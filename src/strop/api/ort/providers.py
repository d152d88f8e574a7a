"""Execution providers. A session runs on the processor, so the one that Strop has is the CPU's."""

import warnings
from collections.abc import Iterable
from typing import Any

from strop.api.ort import errors
from strop.api.ort.options import SessionOptions
from strop.errors import InputError, Listing

CPU = "CPUExecutionProvider"
# It only adds operators that call web services. ONNX Runtime lists it as available, so packages pass it on.
_AZURE = "AzureExecutionProvider"


def check_providers(providers: Any, options: Any) -> None:
    """Refuse a choice that leaves out the processor. `options` has the choice if `providers` is empty."""
    if providers:
        names = _names(providers)
    elif isinstance(options, SessionOptions):
        names = options._providers
    elif getattr(options, "has_providers", bool)():  # older releases have no providers in their options
        names = ["the providers of the SessionOptions, which cannot be read"]
    else:
        names = []

    others = Listing(name for name in names if name not in (CPU, _AZURE))
    if names and CPU not in names:
        message = f"Strop's sessions run on the processor, and cannot use {Listing(names)}. Add {CPU!r} to providers."
        raise errors.also(ValueError, InputError(message))
    if set(names) - {CPU, _AZURE}:
        warnings.warn(f"Strop runs the model on the processor, and does not use {others}.", stacklevel=3)


def _names(providers: Any) -> list[str]:
    """Each provider is a name, or a pair of a name and its options."""
    entries = providers if isinstance(providers, Iterable) and not isinstance(providers, str) else [providers]
    names = [entry[0] if isinstance(entry, tuple | list) and entry else entry for entry in entries]
    if not all(isinstance(name, str) for name in names):
        message = f"providers must be names, or pairs of a name and a dict of options, not {providers!r}."
        raise errors.also(ValueError, InputError(message))
    return names
