"""The first promise: what the last release's manual shows still works, or CHANGELOG.md has the upgrade step."""

import ast
import io
import os
import re
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests.test_docs import ROOT, code_of, run_page

LAST_RELEASE = "3f5addf"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    archive = subprocess.run(["git", "archive", LAST_RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"this needs the history back to {LAST_RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def manual(root):
    return [root / "README.md", *sorted(root.glob("docs/*.md"))]


def shown(pages):
    """The words in these pages' code. A flag counts as its argument's name."""
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    code = " ".join(re.findall(r"```.*?```|`[^`\n]+`", text, re.DOTALL))
    return set(re.findall(r"\w+", code + " " + code.replace("-", "_").replace("__", " ")))


def members(node):
    """The names of a class or a function, and of its methods, arguments and fields, less the private ones."""
    match node:
        case ast.ClassDef():
            yield node.name
            yield from (name for child in node.body for name in members(child))
        case ast.FunctionDef():
            if node.name == "__init__" or not node.name.startswith("_"):
                yield node.name
                yield from (each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg))
            stores = [
                each for each in ast.walk(node) if isinstance(each, ast.Attribute) and type(each.ctx) is ast.Store
            ]
            yield from (each.attr for each in stores if ast.unparse(each.value) == "self")
        case ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]):
            yield name


def offered(root, exported=True):
    """The names in a package's flags and in what it exports, with their bases and `**options`, or in all of it."""
    trees = [ast.parse(file.read_text(encoding="utf-8")) for file in root.glob("envkit/**/*.py")]
    top = [node for tree in trees for node in tree.body]
    lists = [node.value for node in top if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"]
    public, found = {name for names in lists for name in ast.literal_eval(names)}, []
    public |= set() if exported else {node.name for node in top if hasattr(node, "name")}
    while new := [node for node in top if getattr(node, "name", None) in public and node not in found]:
        found += new
        for each in (each for node in new for each in ast.walk(node)):
            for link in filter(None, [*getattr(each, "bases", ()), getattr(each, "kwarg", None)]):
                public |= set(re.findall(r"\w+", ast.unparse(link)))
    texts = [node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    flags = {text[2:].replace("-", "_") for text in texts if re.fullmatch(r"--[\w-]+", str(text))}
    return flags | {name for node in found for name in members(node) if not name.startswith("_")}


def silently_gone(old, new):
    return (shown(manual(old)) & offered(old)) - offered(new, exported=False) - shown([new / "CHANGELOG.md"])


def test_every_name_that_was_shown_remains_or_is_in_the_changelog(release):
    assert not silently_gone(release, ROOT)


def test_a_name_that_goes_without_a_word_is_found(tmp_path):
    files = {
        "old/README.md": "Call `play(env, steps, seed)`, or pass `--log-dir`.",
        "old/envkit/a.py": "__all__ = ['play']\ndef play(env, steps, seed, unshown): add('--log-dir')",
        "new/envkit/a.py": "__all__ = ['play']\ndef play(env): ...\ndef _helper(seed): ...",
        "new/CHANGELOG.md": "`steps` is gone. A seed is a word here.",
    }
    for name, text in files.items():
        Path(tmp_path, name).parent.mkdir(parents=True, exist_ok=True)
        Path(tmp_path, name).write_text(text)
    assert silently_gone(tmp_path / "old", tmp_path / "new") == {"seed", "log_dir"}


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_last_manuals_code_still_runs(release, tmp_path):
    for page in filter(code_of, manual(release)):
        (tmp_path / page.stem).mkdir()
        run_page(page, tmp_path / page.stem)
