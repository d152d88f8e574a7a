"""The one warning about what is left to PyTorch."""

import re
import warnings
from collections.abc import Mapping
from typing import Self

from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.utils.weak import WeakIdKeyDictionary

from strop.errors import Listing, StropError
from strop.frontends.torch.failures import summary_of

_SHOWN = 8  # lines
_NODE_LABEL = re.compile(r"^(node '[^']*' \(\w+\): )+")
_UNKNOWN_OPERATOR = re.compile(r"^  (\S+): nodes? '", re.MULTILINE)

_warners: WeakIdKeyDictionary = WeakIdKeyDictionary()


class Warner:
    """Says each thing once, however many graphs one `torch.compile` leads to."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    @classmethod
    def current(cls) -> Self:
        """Return that of the `torch.compile` whose graph is being compiled."""
        try:
            owner = InstructionTranslator.current_tx().output.compiler_fn
        except AttributeError:  # the back end was called by hand
            return cls()
        return _warners.setdefault(owner, cls())  # type: ignore[no-any-return]

    def say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            warnings.warn(text, stacklevel=2)

    def leave(self, reasons: Mapping[str, str]) -> None:
        """Report the things that PyTorch runs, each with its reason."""
        subjects: dict[str, list[str]] = {}
        for subject, reason in reasons.items():
            if subject not in self._said:
                subjects.setdefault(reason, []).append(subject)
        self._said.update(reasons)
        if subjects:
            lines = Listing((f"  {Listing(names)}: {reason}." for reason, names in subjects.items()), "\n", _SHOWN)
            warnings.warn(f"Strop leaves this to PyTorch:\n{lines}", stacklevel=2)


def reason_in(error: BaseException) -> str:
    """Return an error's cause in one line. Its remedy is for those who export models, and is left out."""
    if not isinstance(error, StropError):
        return summary_of(error)
    if error.__cause__ and not isinstance(error.__cause__, StropError):
        cause = error.__cause__
        while cause.__cause__:
            cause = cause.__cause__
        return f"it cannot be translated ({summary_of(cause)})"
    if unknown := _UNKNOWN_OPERATOR.findall(str(error)):
        return f"Strop does not support ONNX's {Listing(unknown)}"
    return _NODE_LABEL.sub("", str(error)).partition("\n")[0].partition(". ")[0].rstrip(".")
