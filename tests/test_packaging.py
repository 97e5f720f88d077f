"""The distributions as users install them, away from the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from cases import README_PRINTS, examples
from support import MODEL, ROOT

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(900)]

ALONE = """
import sys, numpy as np, maskd_client as mc
vocabulary = mc.Vocabulary([b"a", b"b", b"$"], [2], [2])
for transport in ("shared_memory", "inline"):
    with mc.connect(sys.argv[1], vocabulary, transport=transport) as client:
        logits = np.zeros(3)
        client.step([client.open(client.compile(mc.Regex("b?")))]).apply(logits)
        print(logits.tolist())
"""


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def environment(folder):
    run(sys.executable, "-m", "venv", folder / "env")
    return folder / "env/bin"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_generate_works_once_installed(tmp_path, source):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        [package] = tmp_path.glob("*.whl")
    else:
        package = f"git+file://{ROOT}"
    bin_folder = environment(tmp_path)
    run(bin_folder / "pip", "install", "--no-deps", package)
    # Borrows the dependencies. The checkout stays out of reach, as .pth files do not nest.
    [site] = (tmp_path / "env").glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = run(bin_folder / "python", "-c", "import maskd; print(maskd.__file__)", cwd=tmp_path)
    assert Path(where).is_relative_to(site)
    assert list(site.glob("maskd/bench/schemas/*.json"))
    assert list(site.glob("maskd-*/licenses/LICENSE"))
    metadata = next(site.glob("maskd-*/METADATA")).read_text()
    for extra, cupy in {"cuda": 13, "cuda12": 12, "cuda13": 13}.items():
        assert f"Requires-Dist: cupy-cuda{cupy}x; extra == '{extra}'" in metadata

    (tmp_path / "schema.json").write_text('{"enum": ["red", "green"]}')
    flags = ["--model", MODEL, "--schema", "schema.json", "Name a colour."]
    assert json.loads(run(bin_folder / "maskd", "generate", *flags, cwd=tmp_path)) in {
        "red",
        "green",
    }
    if source == "wheel":
        [program] = examples("README.md")
        assert run(bin_folder / "python", "-c", program, cwd=tmp_path) == README_PRINTS
        (tmp_path / "in.csv").write_text("id,thing\n01,grass\n02,blood\n")
        files = ["--input", "in.csv", "--output", "out.jsonl", "The colour of {thing}?"]
        run(bin_folder / "maskd", "generate", *flags[:-1], *files, cwd=tmp_path)
        results = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
        assert [(r["id"], r["value"] in ("red", "green")) for r in results] == [
            ("01", True),
            ("02", True),
        ]


@pytest.mark.parametrize("pins", [[], ["protobuf==5.29.0", "grpcio==1.71.0", "numpy<2"]])
def test_the_client_works_alone(daemon, tmp_path, pins):
    bin_folder = environment(tmp_path)
    run(bin_folder / "pip", "install", ROOT / "client", *pins)
    installed = {p["name"] for p in json.loads(run(bin_folder / "pip", "list", "--format=json"))}
    assert installed - {"pip", "setuptools", "typing_extensions"} == {
        "maskd-client",
        "grpcio",
        "numpy",
        "protobuf",
    }
    env = os.environ | {"PYTHONWARNINGS": "error"}
    output = run(bin_folder / "python", "-c", ALONE, daemon.target, cwd=tmp_path, env=env)
    assert output.splitlines() == ["[-inf, 0.0, 0.0]"] * 2
