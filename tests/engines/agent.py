"""An agent's loop against a real server, with a model that has never seen a tool call."""

import json

import jsonschema

_FORMATS = jsonschema.FormatChecker()


def run(server, tools, field, turns, **options):
    """Returns the calls, which it validates. `field` holds a request's options in this engine.

    Each turn continues calls that the model would copy, and that are invalid. Every other turn is
    streamed.
    """
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    messages, made = [{"role": "user", "content": "Look into issue 7."}], []
    # So small a model would seldom end a string, were it not steered.
    extra = {field: {"maskd_steer": 1, "maskd_whitespace": "auto"}, "continue_final_message": True}
    options |= {"tools": tools, "extra_body": extra | {"add_generation_prompt": False}}
    for turn in range(turns):
        name = list(schemas)[7 * turn % len(schemas)] if turn else "no_such_tool"
        example = (
            f'<tool_call>\n{{"name": "{name}", "arguments": {{"x": 7}}}}\n</tool_call>\nAgain:\n'
        )
        begun = [*messages, {"role": "assistant", "content": example * 3}]
        calls = server.calls(begun, turn % 2 == 1, tool_choice="auto", **options)
        messages.append({"role": "assistant", "content": "", "tool_calls": calls})
        for call in calls:
            called, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            jsonschema.validate(arguments, schemas[called], format_checker=_FORMATS)
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": "Done."})
            made.append((called, arguments))
    return made
