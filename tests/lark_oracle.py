"""What `lark` itself says of a text."""

import lark


def parses(parser, text):
    try:
        parser.parse(text)
    except lark.UnexpectedInput:
        return False
    return True
