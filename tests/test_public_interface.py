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


def offered(root):
    """The names of a package's classes, functions, arguments, fields and flags, less all inside private ones."""

    def names(node):
        name = getattr(node, "name", None) or ""
        if name.startswith("_") and name != "__init__" and isinstance(node, ast.FunctionDef):
            return
        match node:
            case ast.ClassDef() | ast.FunctionDef():
                yield name
            case ast.arg(arg=name) | ast.AnnAssign(target=ast.Name(id=name)):
                yield name
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name
            case ast.Constant(value=str(flag)) if re.fullmatch(r"--[\w-]+", flag):
                yield flag[2:].replace("-", "_")
        for child in ast.iter_child_nodes(node):
            yield from names(child)

    files = root.glob("envkit/**/*.py")
    return {name for file in files for name in names(ast.parse(file.read_text(encoding="utf-8")))}


def silently_gone(old, new):
    return (shown(manual(old)) & offered(old)) - offered(new) - shown([new / "CHANGELOG.md"])


def test_every_name_that_was_shown_remains_or_is_in_the_changelog(release):
    assert not silently_gone(release, ROOT)


def test_a_name_that_goes_without_a_word_is_found(tmp_path):
    files = {
        "old/README.md": "Call `play(env, steps, seed)`, or pass `--log-dir`.",
        "old/envkit/a.py": "def play(env, steps, seed, unshown): add('--log-dir')",
        "new/envkit/a.py": "def play(env): ...\ndef _helper(seed): ...",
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
