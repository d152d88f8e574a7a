"""From a name that a user typed to the kernels that it means."""

from collections.abc import Callable
from fnmatch import fnmatchcase

from strop.errors import InputError
from strop.graph.catalog import Catalog, Entry, Use
from strop.suggestions import did_you_mean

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
