import pytest
import torch
from tiny_models import tiny_model

from maskd._api import models
from maskd.cli.main import main


@pytest.mark.parametrize("command", ["generate", "eval"])
def test_the_flags_say_how_the_model_is_loaded(
    command, daemon, tokenizer, tmp_path, monkeypatch, capsys
):
    def load_model(*given, stock=models.load_model):
        loaded.append(stock(*given))
        return loaded[-1]

    tiny_model("llama").save_pretrained(tmp_path)
    (tmp_path / "tasks").write_text('{"prompt": "Hi", "expected": 1, "schema": {"const": 1}}')
    monkeypatch.setattr(models, "load_tokenizer", lambda *_: tokenizer)
    monkeypatch.setattr(models, "load_model", load_model)
    loaded, work = [], ["--regex=1", "Hi"] if command == "generate" else [f"{tmp_path}/tasks"]
    flags = [command, *work, f"--model={tmp_path}", "--max-tokens=2", f"--target={daemon.target}"]
    assert main([*flags, "--dtype=bfloat16", "--device=cpu"]) == 0
    assert [model.dtype for model in loaded] == [torch.bfloat16]
    assert main([*flags, "--device=gpu7"]) == 1
    assert "cannot use the device 'gpu7'" in capsys.readouterr().err
