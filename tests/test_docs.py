"""The manual's examples run. A block marked `py` needs a microphone or a download, and does not."""

import re

import pytest

from material import ROOT, SAMPLE_WORDS, words


def run_examples(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    exec("\n".join(blocks), {})


def test_the_readme(model, capsys):
    run_examples("README.md")
    assert words(capsys.readouterr().out) == SAMPLE_WORDS * 2


@pytest.mark.parametrize(
    ("page", "shown"),
    [
        ("apps.md", "computer. False"),
        ("models.md", "en English"),
        ("python.md", " --> 00:00:0"),
        ("profiling.md", "Stats(count=3"),
    ],
)
def test_a_page(model, capsys, page, shown):
    run_examples(f"docs/{page}")
    assert shown in capsys.readouterr().out
