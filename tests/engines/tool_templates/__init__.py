"""Tool calls as each model's chat template writes them.

Nothing here comes from maskd's own description of the formats.
"""

from tool_templates import json_calls, messages, python_calls, xml_calls

TEMPLATES = [
    *json_calls.TEMPLATES,
    *python_calls.TEMPLATES,
    *xml_calls.TEMPLATES,
    *messages.TEMPLATES,
]
