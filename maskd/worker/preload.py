"""What the fork server imports, so that child processes start in milliseconds."""

import importlib.util
import sys

# xgrammar and jsonschema would import these, at 0.1 s to several seconds each, and no child needs
# them. A None in sys.modules makes the import fail.
for _name in ("torch", "transformers", "sentencepiece", "tiktoken", "rfc3987_syntax"):
    sys.modules[_name] = None  # type: ignore[assignment]

# The children need one module of the client's, and not the gRPC that its package would import.
if _client := importlib.util.find_spec("maskd_client"):
    sys.modules.setdefault(_client.name, importlib.util.module_from_spec(_client))

from maskd.worker import children, main  # noqa: E402, F401
