"""Every example in the manual runs: a page's blocks in order, in a scratch folder."""

import re
import shlex
import shutil
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

from invprob.cli.example import EXAMPLES
from tests.cli.running import printed

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("cases/*/*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def examples(page):
    """Each Python block and each invprob command of a page, with the line it starts on."""
    text = page.read_text(encoding="utf-8")
    for block in BLOCK.finditer(text):
        line = text.count("\n", 0, block.start(2))
        if block[1] == "python":
            yield line, block[2]
            continue
        for command in block[2].replace("\\\n", " ").splitlines():
            for part in command.split("&&"):
                words = shlex.split(part, comments=True)
                if words[:1] == ["invprob"] or words == ["cd", "invprob-example"]:
                    yield line, words


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    shutil.copytree(ROOT / "cases", tmp_path / "cases")
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    yield
    pyplot.close("all")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(examples(page))],
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
def test_examples_run(page, scratch, monkeypatch):
    names = {"__name__": "example"}
    for line, example in examples(page):
        if isinstance(example, str):
            exec(compile("\n" * line + example, str(page), "exec"), names)
        elif example[0] == "cd":
            monkeypatch.chdir(example[1])
        else:
            assert printed(*example[1:])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
