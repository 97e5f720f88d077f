import re

import surface
from support import ROOT

DOCS = "\n".join(page.read_text() for page in ROOT.glob("docs/*.md"))


def test_what_is_public_is_what_was_recorded():
    recorded, found = (ROOT / "tests/surface.txt").read_text().splitlines(), surface.surface()
    assert [line for line in recorded if line not in found] == [], "programs may rely on these"
    assert [line for line in found if line not in recorded] == [], "run `make surface`"


def test_the_docs_name_every_flag_variable_and_export():
    names = re.findall(r"--[\w-]+", " ".join(surface.flags()))
    names += [line.partition("=")[0] for line in surface.variables()]
    names += [re.split(r"[(:]", line)[0].rpartition(".")[2] for line in surface.python()]
    assert [name for name in names if not re.search(rf"{name}\b", DOCS)] == []
