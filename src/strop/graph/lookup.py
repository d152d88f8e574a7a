"""From a name that a user typed to the kernels that it means."""

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

from strop.errors import InputError
from strop.graph.catalog import Catalog, Entry, Use
from strop.suggestions import did_you_mean

T = TypeVar("T")

_SHORTEST_ID = 6  # characters of a task's id that may stand for it


def find(catalog: Catalog, name: str) -> list[tuple[Entry, Use | None]]:
    """Return the kernels that a name means. It is tried as a whole name, as the start of a task's id, and as a glob."""
    places = [(entry, use) for entry in catalog for use in entry.uses or [None]]

    def names(entry: Entry, use: Use | None) -> list[str]:
        return [entry.variant.task.id, *([use.kernel, *use.nodes] if use else [])]

    tests: list[Callable[[Entry, Use | None], bool]] = [
        lambda entry, use: name in names(entry, use),
        lambda entry, _: len(name) >= _SHORTEST_ID and entry.variant.task.id.startswith(name.lower()),
        lambda entry, use: any(fnmatchcase(known, name) for known in names(entry, use)),
    ]
    for test in tests:
        if found := [place for place in places if test(*place)]:
            return sorted(found, key=lambda place: place[1] is None or place[1].kernel != name)
    if "," in name and name.strip(", "):  # only now, since a name may itself hold commas
        return [place for part in name.split(",") if part.strip() for place in find(catalog, part.strip())]
    near = did_you_mean(name, {known for place in places for known in names(*place)})
    raise InputError(f"no node, kernel or task matches {name!r}.{near} `strop tasks -v` lists them.")


def matching_sites(
    names: Mapping[str, set[str]], patterns: Sequence[tuple[str, T]], subject: str, example: str, must_match: bool
) -> dict[str, T]:
    """Return what the user has chosen for each site. `names` has all the names by which a site can be called.

    Each pattern is a name or a glob, with its choice. A name wins over a glob, and a later glob over an earlier one.
    `subject` and `example` are words for the error, which comes if `must_match` and a pattern matches no site.
    """
    by_glob: dict[str, T] = {}
    by_name: dict[str, T] = {}
    for pattern, choice in patterns:
        named = [site for site in names if pattern in names[site]]
        found = named or [site for site in names if any(fnmatchcase(name, pattern) for name in names[site])]
        if must_match and not found and pattern != "*":
            near = did_you_mean(pattern, set().union(*names.values()))
            raise InputError(f"no kernel whose {subject} can be chosen matches {pattern!r}.{near} Name {example}.")
        chosen = by_name if named else by_glob
        chosen.update(dict.fromkeys(found, choice))
    return by_glob | by_name
