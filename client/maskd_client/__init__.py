"""The client of maskd: token masks and forced spans for a sampler, one call per step."""

from maskd_client._api.aligned import AlignedSampler
from maskd_client._api.client import Client, connect
from maskd_client._api.device_masks import DeviceMasks
from maskd_client._api.drafts import Draft
from maskd_client._api.reasoning import Reasoning
from maskd_client._api.sequence import Sequence
from maskd_client._api.specs import (
    Choice,
    Ebnf,
    Grammar,
    Json,
    JsonSchema,
    Lark,
    Regex,
    Spec,
    StructuralTag,
    Substring,
    Tools,
    from_response_format,
)
from maskd_client._api.step import Step
from maskd_client._api.vocabulary import Vocabulary
from maskd_client._errors import (
    DaemonError,
    DaemonUnavailable,
    DeadlineExceeded,
    GrammarError,
    MaskdError,
    Overloaded,
    TokenRejected,
    TooManyRestarts,
    UsageError,
    ValidationFailed,
)
from maskd_client._masks.pressure import Pressure
from maskd_client._transport.credentials import Credentials
from maskd_client._version import __version__

__all__ = [
    "AlignedSampler",
    "Choice",
    "Client",
    "Credentials",
    "DaemonError",
    "DaemonUnavailable",
    "DeadlineExceeded",
    "DeviceMasks",
    "Draft",
    "Ebnf",
    "Grammar",
    "GrammarError",
    "Json",
    "JsonSchema",
    "Lark",
    "MaskdError",
    "Overloaded",
    "Pressure",
    "Reasoning",
    "Regex",
    "Sequence",
    "Spec",
    "Step",
    "StructuralTag",
    "Substring",
    "TokenRejected",
    "TooManyRestarts",
    "Tools",
    "UsageError",
    "ValidationFailed",
    "Vocabulary",
    "__version__",
    "connect",
    "from_response_format",
]
