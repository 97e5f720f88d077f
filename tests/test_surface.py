import re

import surface
from support import ROOT

PAGES = [page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]]


def is_shown_as_code(name, pages):
    """As a whole word, in a fenced block or between backticks."""
    code = (part for page in pages for part in re.findall(r"(?ms)^```.*?^```|`[^`]+`", page))
    return any(re.search(rf"(?<![\w-]){name}(?![\w-])", part) for part in code)


def test_what_is_public_is_what_was_recorded():
    recorded, found = (ROOT / "tests/surface.txt").read_text().splitlines(), surface.surface()
    assert [line for line in recorded if line not in found] == [], "programs may rely on these"
    assert [line for line in found if line not in recorded] == [], "run `make surface`"


def test_the_docs_name_every_flag_variable_and_export():
    names = re.findall(r"--[\w-]+", " ".join(surface.flags()))
    names += [line.partition("=")[0] for line in surface.variables()]
    names += [re.split(r"[(:]", line)[0].rpartition(".")[2] for line in surface.python()]
    assert [name for name in names if not is_shown_as_code(name, PAGES)] == []


def test_prose_and_longer_names_do_not_count():
    page = (
        "Then close it with `seq.closed`, or `--max-tokens`.\n```sh\nmaskd serve\n```\nor fork `x`"
    )
    shown = [
        n for n in ("close", "closed", "--max", "serve", "fork") if is_shown_as_code(n, [page])
    ]
    assert shown == ["closed", "serve"]
