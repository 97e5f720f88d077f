import json

import pytest

from maskd.cli.main import main


@pytest.fixture
def check(daemon, tmp_path, capsys, monkeypatch):
    """Saves the files, and runs `maskd check` on them."""
    monkeypatch.chdir(tmp_path)

    def run(files, *flags):
        for name, content in files.items():
            if not isinstance(content, bytes):
                content = (content if isinstance(content, str) else json.dumps(content)).encode()
            (tmp_path / name).write_bytes(content)
        status = main(["check", "--target", daemon.target, *files, *flags])
        out = capsys.readouterr().out
        return status, json.loads(out) if "--json" in flags else out

    return run
