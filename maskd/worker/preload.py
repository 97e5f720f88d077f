"""What the fork server imports, so that child processes start in milliseconds."""

import sys

# Each takes from a tenth of a second to several, and no child needs any. They would come in with
# xgrammar and jsonschema. None makes importing them fail.
for _name in ("torch", "transformers", "sentencepiece", "tiktoken", "rfc3987_syntax"):
    sys.modules[_name] = None  # type: ignore[assignment]

from maskd.worker import children, main  # noqa: E402, F401
