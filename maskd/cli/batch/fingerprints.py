"""What a result depends on, so that a rerun can tell whether it still holds, and if not, why."""

import base64
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

import maskd_client as mc
from maskd._api.models import Checkpoint
from maskd._api.outputs import SCHEMA_OPTIONS, Output
from maskd.cli.models import checkpoint
from maskd.cli.sources import Source
from maskd.grammar.schema.dialects import rewritten
from maskd_client._api.specs import to_message

# The lengths of the digests.
ROW, PART = 12, 6
# The parts of fixed length come last, so that one which was cut short is no fingerprint.
PATTERN = rf"(?:s(\d+)-)?(?:v((?:x|[0-9a-f]+)_\w+)-)?([a-z2-7]{{{ROW}}})-([a-z2-7]{{{3 * PART}}})"
# Before 0.3: one digest, which covered neither the weights nor the validators.
OLD_PATTERN = "[a-z2-7]{16}"

_NOTES = ("title", "description", "examples", "$comment")


class Job(NamedTuple):
    """Limits and sampling are left out, so a rerun may change them for the rows that failed."""

    model: str
    prompt: str
    grammar: str


class Fingerprint(NamedTuple):
    row: str
    job: Job
    # The token limit, if the output was steered to fit it.
    steered_to: int = 0
    # From `Validators.mark`.
    validators: str = ""

    def __str__(self) -> str:
        steered = f"s{self.steered_to}-" * bool(self.steered_to)
        validated = f"v{self.validators}-" * bool(self.validators)
        return f"{steered}{validated}{self.row}-{''.join(self.job)}"


def read(text: str) -> Fingerprint | None:
    """None for one of an older release."""
    if not (found := re.fullmatch(PATTERN, text)):
        return None
    job = Job(*(found[4][start : start + PART] for start in range(0, 3 * PART, PART)))
    return Fingerprint(found[3], job, int(found[1] or 0), found[2] or "")


def digest(value: Any, length: int = PART) -> str:
    return (
        base64.b32encode(hashlib.sha256(json.dumps(value).encode()).digest())
        .decode()
        .lower()[:length]
    )


def of_grammar(output: Output) -> str:
    if not isinstance(output.spec, mc.JsonSchema):
        return digest(to_message(output.spec, "auto", False).SerializeToString().hex())
    schema = rewritten(output.schema, lambda s: {k: v for k, v in s.items() if k not in _NOTES})
    return digest([schema, *(getattr(output.spec, name) for name in SCHEMA_OPTIONS)])


def of_model(source: Source) -> str:
    """A server tells only the name of its weights, so the user adds the rest."""
    if source.is_remote:
        return digest([source.endpoint.model, source.endpoint.root, source.args.revision])
    return _of_checkpoint(checkpoint(source.args))


def _of_checkpoint(source: Checkpoint) -> str:
    """A folder goes by its contents, wherever it is, and a hub's model by its commit."""
    try:
        if not os.path.isdir(source.name):
            return digest([source.name, _commit(source), source.dtype])
        contents = []
        for path in source.files():
            with path.open("rb") as opened:
                summed = hashlib.file_digest(opened, xxhash.xxh3_128)
            contents.append([path.name, summed.hexdigest()])
        return digest([contents, source.dtype])
    except (OSError, ValueError) as error:
        raise mc.UsageError(f"cannot load the model {source.name}: {error}") from None


def _commit(source: Checkpoint) -> str:
    from huggingface_hub import errors, hf_hub_download

    try:
        file = hf_hub_download(source.name, "config.json", revision=source.revision)
    except errors.EntryNotFoundError:
        file = hf_hub_download(source.name, "adapter_config.json", revision=source.revision)
    return Path(file).parent.name
