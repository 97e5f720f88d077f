"""What the fork server imports, so that child processes start in milliseconds."""

import sys

# xgrammar and jsonschema would import these, at 0.1 s to several seconds each, and no child needs
# them. A None in sys.modules makes the import fail.
for _name in ("torch", "transformers", "sentencepiece", "tiktoken", "rfc3987_syntax"):
    sys.modules[_name] = None  # type: ignore[assignment]

from maskd.worker import children, main  # noqa: E402, F401
