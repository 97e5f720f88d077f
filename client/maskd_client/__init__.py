"""The client of maskd: token masks and forced spans for a sampler, one call per step."""

from maskd_client._aligned import AlignedSampler
from maskd_client._client import Client
from maskd_client._connect import connect
from maskd_client._credentials import Credentials
from maskd_client._device_masks import DeviceMasks
from maskd_client._draft import Draft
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
from maskd_client._grammar import (
    Choice,
    Ebnf,
    Grammar,
    Json,
    JsonSchema,
    Lark,
    Regex,
    Spec,
    StructuralTag,
    Tools,
    from_response_format,
)
from maskd_client._pressure import Pressure
from maskd_client._reasoning import Reasoning
from maskd_client._sequence import Sequence
from maskd_client._step import Step
from maskd_client._version import __version__
from maskd_client._vocabulary import Vocabulary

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
