import tomllib
from pathlib import Path

from strop.extras import EXTRAS


def test_messages_name_the_packages_that_the_extras_install():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = {name: tuple(x) for name, x in extras.items() if name not in ("all", "dev", "docs")}
    assert {name: extra.requirements for name, extra in EXTRAS.items()} == declared
