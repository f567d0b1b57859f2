"""MkDocs hooks: the README as the first page, the API reference, and the cases beside them."""

import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from mkdocs.structure.files import File

import invprob

ROOT = Path(__file__).parent.parent


def on_files(files: Any, config: Any) -> Any:
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "index.md", content=_relinked(readme)))
    files.append(File.generated(config, "api.md", content="\n\n".join(_reference())))
    for path in sorted((ROOT / "cases").rglob("*")):
        name = path.relative_to(ROOT).as_posix()
        if path.suffix == ".md":
            content = _relinked(path.read_text(encoding="utf-8"))
            files.append(File.generated(config, name, content=content))
        elif path.suffix in (".png", ".csv", ".py", ".json"):
            files.append(File.generated(config, name, abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.generated_by:
        return markdown
    markdown = markdown.replace("](../README.md", "](index.md").replace("](../cases/", "](cases/")
    return _relinked(markdown)


def _relinked(markdown: str) -> str:
    """Links as they must be once docs/ is the root, and a case's folder has become its page."""
    markdown = re.sub(r"\]\(((?:\.\./)*)docs/", r"](\1", markdown)
    return re.sub(r"\]\(((?:\.\./)*cases/\w+)/?\)", r"](\1/README.md)", markdown)


def _reference() -> Iterator[str]:
    yield "# API reference\n\n## invprob"
    public = {name: getattr(invprob, name) for name in invprob.__all__}
    fields = [name for name, value in public.items() if isinstance(value, ModuleType)]
    for name in sorted(public.keys() - fields, key=lambda name: (name[0].isupper(), name)):
        yield f"::: {public[name].__module__}.{name}"
    for field in fields:
        yield f"## invprob.{field}"
        for name in getattr(invprob, field).__all__:
            yield f"::: invprob.{field}.{name}"
