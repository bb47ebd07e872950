"""The manual's code runs, its site builds with no broken link, and its reference covers every public name."""

import inspect
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import gymnasium
import pytest

ROOT = Path(__file__).parents[1]
GUIDES = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *GUIDES]
PACKAGES = "adapters agents atari logs multi reports rollout snapshots testing testing.strategies vec wrappers"


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL))


def run_page(page, folder):
    code = code_of(page)
    assert not re.search(r"""backend=["']ray|import ray""", code), "Only the Ray tests may start Ray."
    if "tianshou" in code and sys.version_info < (3, 11):
        pytest.skip("Tianshou needs Python 3.11")
    (folder / "page.py").write_text(code, encoding="utf-8")
    result = subprocess.run([sys.executable, "page.py"], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, f"{page.name}: {result.stderr}"


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda p: p.name)
def test_the_code_runs(page, tmp_path):
    run_page(page, tmp_path)


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert not [page.name for page in GUIDES if f"(docs/{page.name})" not in readme]


def is_ours(value):
    return getattr(value, "__module__", "").startswith("envkit")


def documented_objects():
    """Every public name, and each class's methods and properties, unless a public or a foreign base describes them."""
    modules = map(import_module, ["envkit", *(f"envkit.{name}" for name in PACKAGES.split())])
    public = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    classes = [value for value in public.values() if inspect.isclass(value)]
    for name, value in public.items():
        yield name, value
        if inspect.isclass(value):
            described = {key for base in value.__mro__[1:] if base in classes or not is_ours(base) for key in dir(base)}
            for key in sorted(set(dir(value)) - described):
                member = getattr(value, key)
                is_code = isinstance(member, property) or inspect.isroutine(member)
                if is_code and is_ours(getattr(member, "fget", member)) and not key.startswith(("_", "envkit_")):
                    yield f"{name}.{key}", member


def test_the_site_builds_strictly_and_has_every_public_name(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    html = "".join(page.read_text(encoding="utf-8") for page in tmp_path.glob("reference/*/index.html"))
    headings = set(re.findall(r'<h\d id="([\w.]+)"', html))
    assert not [name for name, _ in documented_objects() if name not in headings]


def undescribed(value):
    """The parameters that are neither an entry of the docstring nor in backticks in it. A wrapper's env is obvious."""
    text = value.__doc__ or ""
    entries = re.findall(r"^ +\*{0,2}(\w+)(?: \(.*\))?:", text, re.MULTILINE)
    named = {"self", *entries, *re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", text)))}
    if inspect.isclass(value) and issubclass(value, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        named |= {"env", "envs"}
    if inspect.isclass(value) and not inspect.isfunction(value.__init__) and not issubclass(value, tuple):
        return []
    return [name for name in inspect.signature(value).parameters if name not in named]


def test_every_docstring_names_each_parameter():
    ours = {name: value for name, value in documented_objects() if callable(value) and is_ours(value)}
    assert not [name for name, value in ours.items() if not value.__doc__]
    assert not {name: missing for name, value in ours.items() if (missing := undescribed(value))}


def test_a_parameter_that_is_only_an_english_word_in_the_docstring_does_not_count():
    def play(env, steps, seed, **options):
        """Play `env` for some steps.

        Args:
            seed: For the first reset.
        """

    assert undescribed(play) == ["steps", "options"]
