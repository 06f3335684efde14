import re
import runpy
from pathlib import Path

import pytest
import torch
from guide_files import GUIDES, commands_of, write_files
from helpers import run_examples, shell

import torch_dtype_passes as tdp

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def read(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [p for p in PAGES if "```python" in read(p)], ids=lambda p: p.name)
def test_the_examples_on_a_page_run(page, tmp_path):
    """They check their own claims."""
    assert run_examples(read(page), tmp_path)["tdp"] is tdp


@pytest.mark.parametrize("guide", list(filter(commands_of, GUIDES)), ids=lambda guide: guide.name)
def test_the_commands_of_a_guide_run(guide, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files()
    for words, code in commands_of(guide):
        done = shell(*words)
        assert done.returncode == code, (words, done.stdout, done.stderr)


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", read(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", read(page)):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors_of(target), (page.name, path, anchor)


def test_the_api_page_has_every_public_name():
    assert [name for name in tdp.__all__ if f"## {name}\n" not in read(ROOT / "docs/api.md")] == []


def test_the_op_table_is_current():
    def op_names(text):
        return set(re.findall(r"^\| `(\w+)`", text, re.MULTILINE))

    generated = runpy.run_path(str(ROOT / "docs/generate_ops.py"))["page"]()
    stored = read(ROOT / "docs/ops.md").rstrip()
    assert op_names(generated) <= op_names(stored), "Run `make docs`."
    if torch.__version__.startswith("2.13."):  # Overloads come and go between releases.
        assert generated == stored, "Run `make docs`."


def test_the_demo(capsys):
    runpy.run_path(str(ROOT / "examples/demo.py"))["compare"]()
    rows = capsys.readouterr().out.splitlines()[1:7]
    assert all(row[74:].startswith("ok") for row in rows)
    assert any("WRONG" in row for row in rows)


def test_the_overflow_example(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples/find_overflow.py"), run_name="__main__")
    assert re.search(r"Failed.*module: layers\.2.*Passed", capsys.readouterr().out, re.DOTALL)
