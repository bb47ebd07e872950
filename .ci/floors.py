"""Print the lowest version that pyproject.toml allows of each dependency, and of those of the extras given."""

import sys
from pathlib import Path

import tomllib

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [project["optional-dependencies"][name] for name in sys.argv[1:]]
for requirement in sum(extras, project["dependencies"]):
    if not requirement.startswith(project["name"]):
        name, semicolon, marker = requirement.partition(";")
        print(name.replace(">=", "==") + semicolon + marker)
