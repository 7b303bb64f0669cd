"""Runs the code in the README and the manual. Each page shares one namespace."""

import inspect
import pathlib
import re

import pytest

import optax_adaptive as oa

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(p, id=p.name, marks=[pytest.mark.slow] * (p.parent != ROOT))
        for p in PAGES
        if BLOCK.search(p.read_text())
    ],
)
def test_examples_print_what_their_comments_say(page, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(BLOCK.findall(page.read_text()))
    exec(code, {"__name__": "example"})
    expected = re.findall(r"^print\(.*  # (.*)$", code, re.MULTILINE)
    assert expected
    assert capsys.readouterr().out.splitlines() == expected


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert [t for t in targets if not (page.parent / t).exists()] == []


def test_every_public_name_has_an_example():
    assert [n for n in oa.__all__ if ">>>" not in inspect.getdoc(getattr(oa, n))] == []
