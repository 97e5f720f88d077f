"""`maskd.generate`."""

import copy
import dataclasses
import datetime
import decimal
import enum
import functools
import os
import pty
import re
import subprocess
import sys
from typing import Annotated, Literal, TypedDict

import psutil
import pydantic
import pytest
import torch
from daemons import eventually
from support import MODEL, closed
from tiny_models import tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import maskd
import maskd_client as mc
from maskd._api import reuse
from maskd_client.engines import transformers as engine

Short = Annotated[str, pydantic.Field(max_length=3)]
Digit = Annotated[int, pydantic.Field(ge=0, le=9)]


class Colour(enum.Enum):
    RED = "red"
    BLUE = 2


class Point(TypedDict):
    x: Digit


class Tree(Point, total=False):
    below: "Annotated[list[Tree], pydantic.Field(max_length=0)]"


@dataclasses.dataclass
class Pin:
    colour: Colour
    at: Point


class Visit(pydantic.BaseModel):
    day: datetime.date = pydantic.Field(alias="Day")
    colour: Colour


@pytest.fixture(scope="module")
def tiny():
    return tiny_model("llama", max_position_embeddings=128)


@pytest.fixture(scope="module")
def generate(daemon, tiny, tokenizer):
    yield functools.partial(maskd.generate, tiny, tokenizer=tokenizer, target=daemon.target)
    reuse.kept().close()


@pytest.mark.parametrize(
    ("output", "holds"),
    [
        (Visit, lambda v: type(v.day) is datetime.date and type(v.colour) is Colour),
        (Pin, lambda v: type(v) is Pin and v.at["x"] in range(10)),
        (Point, lambda v: type(v) is dict and list(v) == ["x"]),
        (Tree, lambda v: v["x"] in range(10) and v.get("below", []) == []),
        (Colour, lambda v: type(v) is Colour),
        (Literal["a", None], lambda v: v in ("a", None)),
        (
            Annotated[list[Colour], pydantic.Field(min_length=2, max_length=2)],
            lambda v: list(map(type, v)) == [Colour] * 2,
        ),
        (Annotated[decimal.Decimal, pydantic.Field(ge=1, le=2)], lambda v: 1 <= v.normalize() <= 2),
        (bool, lambda v: type(v) is bool),
        (int, lambda v: type(v) is int),
        (Short, lambda v: type(v) is str and len(v) <= 3),
        (closed(n={"const": 1}), lambda v: v == {"n": 1}),
        (mc.JsonSchema(Pin, whitespace="compact"), lambda v: type(v) is Pin),
        (mc.Regex("[0-9]{3}"), lambda v: re.fullmatch("[0-9]{3}", v)),
    ],
)
def test_the_value_is_an_instance_of_the_output(generate, output, holds):
    result = generate("Hi", output)
    assert (type(result), result.error) == (maskd.Result, None)
    assert holds(result.value)


def test_a_list_gives_each_prompt_its_own_result_in_order(generate):
    chat = [{"role": "user", "content": "b b b"}]
    prompts, spec = ["a", "b b b", chat, "c c"], mc.Regex("id: [a-z]{6}")
    results = generate(iter(prompts), spec, batch_size=2)
    assert [r.value for r in results] == [generate(prompt, spec).value for prompt in prompts]
    assert len({r.value for r in results}) == 3
    assert all(r.forward_passes < len(r.tokens) for r in results)
    assert generate([], spec) == []


def test_options_have_their_effect(generate):
    word = functools.partial(generate, "Hi", mc.Regex("[a-z]{6}"))
    assert word(raw=True).value != word().value
    first, again, other = (word(temperature=5, seed=seed).value for seed in (1, 1, 2))
    assert first == again != other
    assert generate("Hi", Point, whitespace="compact").text[:-2] == '{"x":'
    assert "raise max_tokens" in str(generate("Hi", str, max_tokens=4).error)
    assert type(generate("Hi", str, max_tokens=4, steer=True).value) is str


@pytest.mark.parametrize("options", [{"temperature": 5}, {"temperature": 5, "jump": False}, {}])
def test_a_seed_leaves_torchs_own_generator_alone(generate, options):
    before = torch.get_rng_state()
    first, again = (generate("Hi", mc.Regex("[a-z]{6}"), seed=0, **options) for _ in range(2))
    assert (first.value, torch.equal(torch.get_rng_state(), before)) == (again.value, True)


def test_a_seed_gives_each_prompt_its_own_sample_at_any_batch_size(generate):
    def words(size):
        options = {"temperature": 5, "seed": 1, "batch_size": size}
        return [r.value for r in generate(["Hi"] * 3, mc.Regex("[a-z]{6}"), **options)]

    assert (len(set(one := words(1))), one) == (3, words(3))


def test_only_the_caller_or_the_model_sets_top_k(generate, tiny, monkeypatch):
    def distinct(**options):
        options |= {"temperature": 100, "seed": 0, "max_tokens": 1, "batch_size": 64}
        return len({r.tokens[0] for r in generate(["Hi"] * 64, mc.Regex("[a-z]+"), **options)})

    assert (distinct() > 50, distinct(top_k=2)) == (True, 2)
    monkeypatch.setattr(tiny.generation_config, "top_k", 3)
    assert distinct() == 3


def test_an_empty_prompt_is_an_error(generate):
    results = generate(["", " \n", [{"role": "user", "content": ""}]], bool)
    assert [(r.value, str(r.error)) for r in results] == [(None, "the prompt is empty")] * 3


@pytest.mark.parametrize("raw", [False, True])
def test_a_retry_shows_the_model_its_answer_and_the_validators_message(
    generate, tiny, tokenizer, monkeypatch, raw
):
    monkeypatch.setattr(tiny.config, "max_position_embeddings", 300)
    shown, real = [], engine.generate

    def watching(client, model, prompts, *rest, **options):
        shown.extend(tokenizer.batch_decode(prompts))
        return real(client, model, prompts, *rest, **options)

    def picky(value):
        assert len(shown) % 2 == 0, "no way"
        return value

    monkeypatch.setattr(engine, "generate", watching)
    kind = Annotated[Literal["yes"], pydantic.AfterValidator(picky)]
    result = generate("Hi", kind, retries=3, raw=raw)
    assert (result.value, result.attempts) == ("yes", 2)
    assert re.search(r'(?s)Hi.*"yes".*no way', shown[1])
    assert ("<|im_start|>" in shown[1]) != raw
    assert "no way" in str(generate("word " * 255, kind, retries=3).error)


def test_ctrl_c_keeps_the_results_so_far(generate):
    ended = []

    def third_is_interrupted(value):
        if len(ended) == 2:
            raise KeyboardInterrupt
        ended.append(value)
        return value

    kind = Annotated[bool, pydantic.AfterValidator(third_is_interrupted)]
    with pytest.raises(KeyboardInterrupt, match="2 of 4") as stop:
        generate(["a"] * 4, kind, batch_size=1)
    assert type(stop.value) is maskd.Interrupted
    assert [r.value for r in stop.value.results] == [*ended, None, None]
    assert "interrupted" in str(stop.value.results[-1].error)
    assert generate("a", bool).value == ended[0]


def test_options_reach_the_chat_template(generate, tokenizer, monkeypatch):
    template = "{{ messages[0].content }}{{ ' now' if enable_thinking is false }}{{ tail }}"
    monkeypatch.setattr(tokenizer, "chat_template", template)
    word = functools.partial(generate, output=mc.Regex("[a-z]{6}"))
    values = [word("Hi", enable_thinking=False), word("Hi", chat_template_kwargs={"tail": " now"})]
    assert {r.value for r in values} == {word("Hi now").value} != {word("Hi").value}


@pytest.mark.slow
def test_a_folder_is_loaded_as_asked_and_again_when_it_changes(daemon, tokenizer, tmp_path):
    def word(**options):
        spec = mc.Regex("[a-z]{6}")
        return maskd.generate(tmp_path, "Hi", spec, target=daemon.target, **options).value

    tokenizer.save_pretrained(tmp_path)
    (model := tiny_model("llama")).save_pretrained(tmp_path)
    first, held = word(), reuse.kept()._model[1]
    assert (word(), reuse.kept()._model[1]) == (first, held)
    model.lm_head.weight.data.neg_()
    model.save_pretrained(tmp_path)
    assert word() != first
    word(dtype=torch.bfloat16, device="cpu")
    assert reuse.kept()._model[1].dtype == torch.bfloat16
    for options, message in (({"device": "gpu7"}, "the device"), ({"dtype": "int3"}, "dtype is")):
        with pytest.raises(mc.UsageError, match=message):
            word(**options)


def test_a_revision_reaches_the_hub(daemon, tiny, tokenizer, monkeypatch):
    asked = []
    for kind, loaded in ((AutoTokenizer, tokenizer), (AutoModelForCausalLM, copy.deepcopy(tiny))):

        def load(_, revision, loaded=loaded, **__):
            asked.append(revision)
            return loaded

        monkeypatch.setattr(kind, "from_pretrained", load)
    for revision in ("v1", "v1", "v2"):
        maskd.generate("a/b", "Hi", bool, revision=revision, target=daemon.target)
    assert asked == ["v1", "v1", "v2", "v2"]


class Table:
    """What matters of a DataFrame."""

    columns = ("text",)

    def __iter__(self):
        return iter(self.columns)


def test_a_failed_item_has_its_error_and_the_others_their_values(generate):
    prompts = ["Hi", "word " * 200, [{"content": "no role"}], None, "\ud800", "Ho"]
    results = generate(prompts, bool, batch_size=2)
    assert [type(r.value) for r in results] == [bool, *[type(None)] * 4, bool]
    causes = ["the model takes 128", "role", "not None", "Unicode"]
    assert all(c in str(r.error) for c, r in zip(causes, results[1:5], strict=True))


def test_a_validator_fails_only_its_own_item(generate):
    calls = []

    def picky(value):
        calls.append(value)
        return [1 / (len(calls) - 1), int("x" if len(calls) == 2 else 7)][1]

    results = generate(["a", "b", "c"], Annotated[bool, pydantic.AfterValidator(picky)])
    assert sorted((str(r.value), type(r.error)) for r in results)[0] == ("7", type(None))
    errors = " ".join(str(r.error) for r in results if isinstance(r.error, mc.ValidationFailed))
    assert all(cause in errors for cause in ("ZeroDivisionError", "invalid literal"))


def test_a_lack_of_memory_shrinks_the_batch_and_fails_only_what_cannot_fit(generate, tiny):
    def limit(_, inputs):
        if inputs[0].numel() > 40:
            raise torch.cuda.OutOfMemoryError

    prompts = [f"{n} " * 15 for n in range(4)] + ["word " * 60]
    with tiny.model.embed_tokens.register_forward_pre_hook(limit):
        *fitting, large = generate(prompts, bool, raw=True)
    assert [r.error for r in fitting] == [None] * 4
    assert "no memory" in str(large.error)


def test_a_lost_daemon_keeps_what_was_done_and_is_waited_for_once(generate, monkeypatch):
    lost, calls = mc.DaemonUnavailable("lost"), []

    def losing(*_, on_result, **__):
        calls.append(1)
        on_result(0, engine.Result("true", finish_reason="stop"))
        on_result(1, engine.Result(finish_reason="error", error=lost))

    monkeypatch.setattr(engine, "generate", losing)
    results = generate(["a"] * 70, bool, batch_size=1)
    assert [(r.value, r.error) for r in results] == [(True, None)] + [(None, lost)] * 69
    assert len(calls) == 1


def test_progress_is_shown_only_on_a_terminal_or_on_request(generate, capsys):
    generate(["a", "b"], bool)
    assert capsys.readouterr() == ("", "")
    generate(["a", "b"], bool, progress=True)
    assert capsys.readouterr() == ("", "1 of 2\n2 of 2\n")


@pytest.mark.parametrize(
    ("prompts", "output", "options", "message"),
    [
        ("Hi", ["a", "b"], {}, "use Literal"),
        ("Hi", closed, {}, "not a function"),
        ("Hi", int, {"seed": "1"}, "seed must"),
        ("Hi", psutil.Process, {}, "has no JSON Schema"),
        ("Hi", {"type": "array", "uniqueItems": True}, {}, "uniqueItems"),
        ("Hi", mc.Json(), {"whitespace": "compact"}, "to the Spec itself"),
        ("Hi", int, {"batch_size": 0}, "batch_size must"),
        ("Hi", int, {"temperature": -1}, "temperature must"),
        ("Hi", int, {"num_return_sequences": 2}, "an option of maskd_client"),
        (Table(), int, {}, "one column of it"),
        ("Hi", int, {"temprature": 1}, "temprature is no option.*did you mean temperature"),
        ("Hi", int, {"retries": -1}, "retries must"),
        ("Hi", int, {"dtype": "float16"}, "loaded already"),
        ("Hi", int, {"served_model": "m"}, "goes with a server"),
        ("Hi", int, {"enable_thinking": True}, "template has no option enable_thinking"),
        ("Hi", int, {"enable_thinking": False, "raw": True}, "no chat template"),
        ({"role": "user"}, int, {}, "a string, a chat or a list"),
    ],
)
def test_a_bad_call_raises(generate, prompts, output, options, message):
    with pytest.raises((mc.GrammarError, mc.UsageError), match=message):
        generate(prompts, output, **options)


def test_nothing_heavy_is_imported_on_the_way_to_serving():
    program = "import sys, maskd.cli.main as m, maskd.server.serve; m.make_parser()\n"
    program += "print({'torch', 'transformers', 'pydantic', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


OWN_DAEMON = f"""
import maskd, psutil
held = []
def daemon():
    assert [type(r.value) for r in maskd.generate({MODEL!r}, ["Hi", "Ho"], bool)] == [bool] * 2
    held.append(maskd.generate({MODEL!r}, [None], bool))
    [child] = [c for c in psutil.Process().children() if "serve" in c.cmdline()]
    print(child.pid)
    return child
daemon(); killed = daemon(); killed.kill(); killed.wait(); daemon()
"""


@pytest.mark.slow
def test_a_private_daemon_is_used_again_replaced_if_it_dies_and_ends_with_the_program():
    screen, terminal = pty.openpty()
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", OWN_DAEMON]
    env = os.environ | {"TERM": "xterm"}
    out = subprocess.check_output(command, stderr=terminal, env=env)
    first, second, third = map(int, out.split())
    assert first == second != third
    eventually(lambda: not psutil.pid_exists(third))
    os.close(terminal)
    shown = os.read(screen, 1 << 16).decode()
    os.close(screen)
    assert (shown.count(f"loading {MODEL}"), "2/2" in shown, "Warning" in shown) == (1, True, False)
    assert "shutting down" not in shown
