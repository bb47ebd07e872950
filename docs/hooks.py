"""MkDocs hooks that add the README, the examples and other files from outside docs/ to the site."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
ROOT_PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md", "LICENSE": "LICENSE.md"}
ROOT_PAGES["CHANGELOG.md"] = "changelog.md"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for name, page in ROOT_PAGES.items():
        text = (ROOT / name).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    for script in sorted((ROOT / "examples").glob("*.py")):
        text = f"# examples/{script.name}\n\n```python\n{script.read_text(encoding='utf-8')}```\n"
        files.append(File.generated(config, f"examples/{script.stem}.md", content=text))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """Links are written to work in the repository. Point them at the pages that `on_files` added."""
    for name, page in ROOT_PAGES.items():
        markdown = re.sub(rf"\]\((\.\./)?{name}", f"]({page}", markdown)
    return re.sub(r"\]\((\.\./)?(examples/\w+)\.py\)", r"](\2.md)", markdown)
