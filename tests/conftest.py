import shutil
from importlib import resources

import pytest
import torch
import transformers
from daemons import Daemon
from support import MODEL, PERSON, encode

import maskd_client as mc
from maskd._bytewise import connect_bytewise
from maskd.cli import models
from maskd.cli.main import main
from maskd_client._api.vocabulary import read_vocabulary


@pytest.fixture(scope="session")
def daemon():
    flags = "--workers=2", "--max-tokenizers=8", "--listen=127.0.0.1:0"
    with Daemon(*flags, listen=2) as running:
        yield running
        assert "Traceback" not in running.log(), running.log().partition("Traceback")[2][:3000]


@pytest.fixture(scope="session")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="session")
def sentencepiece(tmp_path_factory):
    """Mistral 7B's tokenizer, which falls back to bytes."""
    folder = tmp_path_factory.mktemp("sentencepiece")
    source = resources.files("mistral_common") / "data/tokenizer.model.v1"
    shutil.copy(source, folder / "tokenizer.model")
    return transformers.LlamaTokenizer.from_pretrained(folder)


@pytest.fixture(scope="session")
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


@pytest.fixture(scope="session")
def client(daemon, tokenizer):
    with mc.connect(daemon.target, tokenizer=tokenizer) as connected:
        yield connected


@pytest.fixture(scope="session")
def vocabulary(tokenizer):
    """The same tokenizer, read once, for tests that connect many times."""
    return read_vocabulary(tokenizer)


@pytest.fixture(scope="session")
def bytewise(daemon):
    with connect_bytewise(daemon.target) as connected:
        yield connected


@pytest.fixture(params=["llguidance", "xgrammar"])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def person(client):
    """In a fixed layout, so that it begins with a span."""
    return client.compile(mc.JsonSchema(PERSON, "spaced"), backend="xgrammar")


@pytest.fixture
def step(client, tokenizer, person):
    """Masks that allow one token, nearly all, about half, and all."""
    start, string = client.open(person), client.open(person)
    string.accept(encode(tokenizer, '{"name": "'))
    return client.step([start, string, client.open(client.compile(mc.Regex("( [a-z]+)+"))), None])


@pytest.fixture
def command(daemon, model, tokenizer, capsys, monkeypatch):
    """Runs a command in this process, with the model that is loaded already."""
    monkeypatch.setattr(models, "load_model", lambda _: model)
    monkeypatch.setattr(models, "load_tokenizer", lambda _: tokenizer)

    def run(*arguments):
        return main([*map(str, arguments), "--target", daemon.target]), *capsys.readouterr()

    return run
