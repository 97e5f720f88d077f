import pytest

from maskd.cli import models
from maskd.cli.main import main


@pytest.fixture
def command(daemon, model, tokenizer, capsys, monkeypatch):
    """Runs a command in this process, with the model that is loaded already."""
    monkeypatch.setattr(models, "load_model", lambda _: model)
    monkeypatch.setattr(models, "load_tokenizer", lambda _: tokenizer)

    def run(*arguments):
        return main([*map(str, arguments), "--target", daemon.target]), *capsys.readouterr()

    return run
