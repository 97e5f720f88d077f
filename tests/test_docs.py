"""The docs' examples run, and their links lead somewhere.

The engines' tests run the example in engines.md, and the GPU tests the one in gpu.md.
"""

import functools
import json
import re
import shlex
import subprocess
import sys

import pytest
import torch
from cases import README_PRINTS, examples
from support import MODEL, ROOT, closed

import maskd
import maskd_client as mc
from maskd.cli.main import make_parser
from maskd_client.engines.transformers import generate

PAGES = [page.relative_to(ROOT) for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]]


@pytest.mark.slow
def test_the_readmes_program(capsys):
    [program] = examples("README.md")
    assert len(program.splitlines()) <= 6
    exec(program, {})
    assert capsys.readouterr().out == README_PRINTS


@pytest.mark.slow
def test_the_sampler_loop():
    command = [sys.executable, ROOT / "examples/sampler_loop.py"]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    assert json.loads(output) == {"capital_city": "Paris"}


@pytest.mark.parametrize(
    ("page", "claim"),
    [
        ("client", "seq.finished and seq.error is None"),
        ("library", "len(reviews) == 2 and results[0].finish_reason == 'stop'"),
        ("tools", "client.compile(spec).exact"),
        ("quality", "result.reasoning and result.finish_reason == 'stop' and not seq.steered"),
    ],
)
def test_the_fragments_of_a_page(client, model, tokenizer, daemon, monkeypatch, page, claim):
    shared = functools.partial(maskd.generate, tokenizer=tokenizer, target=daemon.target)
    monkeypatch.setattr(maskd, "generate", shared)
    inputs = tokenizer("The capital of France, as JSON: ", return_tensors="pt")
    prompt, fed = inputs.input_ids[0].tolist(), []

    def forward(tokens):
        fed.extend(tokens)
        return model(torch.tensor([fed]), logits_to_keep=1).logits[0, -1]

    names = {"mc": mc, "generate": generate, "client": client, "model": model, "inputs": inputs}
    names |= {"prompt_ids": prompt, "prompts": [prompt], "schema": closed(city={"enum": ["Paris"]})}
    names |= {"forward": forward, "sample": torch.argmax}
    names["tools"] = [{"name": "visit", "parameters": names["schema"]}]
    exec("\n".join(examples(f"docs/{page}.md")), names)
    assert eval(claim, names)


def commands(language):
    for page in PAGES:
        for block in examples(page, language):
            for line, output in re.findall(r"^(?:\$ )?(maskd .*)\n((?s:.*))", block, re.MULTILINE):
                yield shlex.split(line, comments=True)[1:], output


@pytest.mark.parametrize(("arguments", "output"), list(commands("console")))
def test_a_session_prints_what_the_page_shows(command, monkeypatch, arguments, output):
    def words(text):
        return re.sub(r"[0-9a-f]{12}|[\d.]+", "0", text).split()

    monkeypatch.chdir(ROOT)
    _, out, err = command(*arguments)
    assert words(out + err) == words(output)


def test_every_command_line_parses():
    blocks = [block for page in PAGES for block in examples(page, "sh")]
    lines = re.findall(r"^maskd (.*?)(?: &)?$", "".join(blocks), re.MULTILINE)
    assert len([make_parser().parse_args(shlex.split(line, comments=True)) for line in lines]) > 3


def test_the_readme_shows_the_demo(command, monkeypatch):
    recipe = subprocess.check_output(["make", "--dry-run", "demo"], cwd=ROOT, text=True)
    arguments = shlex.split(recipe.replace("\\\n", "").partition("/maskd ")[2].splitlines()[0])
    monkeypatch.chdir(ROOT)
    _, out, err = command(*arguments, "--color=never")
    # The passes depend on the layouts that this daemon has seen before.
    [shown] = examples("README.md", "text")
    assert (MODEL in arguments, (out + err).split(" forced")[0]) == (
        True,
        shown.split(" forced")[0],
    )


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]


def test_each_file_that_the_architecture_names_exists():
    text = (ROOT / "docs/architecture.md").read_text()
    names = re.findall(r"`(\w+/[\w/.]+)`", text)
    packages = [ROOT / "maskd", ROOT / "client/maskd_client"]
    assert names
    assert [name for name in names if not any((top / name).exists() for top in packages)] == []


def test_the_map_of_the_modules_has_every_package():
    _, shown = examples("docs/architecture.md", "text")
    mapped = set()
    for top, lines in re.findall(r"^(\S+)\n((?: .*\n)+)", shown, re.MULTILINE):
        mapped |= {ROOT / top / name for name in re.findall(r"^  (\w+)/", lines, re.MULTILINE)}
    tops = ("maskd", "client/maskd_client")
    assert mapped == {init.parent for top in tops for init in (ROOT / top).glob("*/__init__.py")}
