"""Lowering a JSON Schema to a grammar.

read     the document becomes formulas, with references resolved and drafts evened out
solve    a formula becomes a union of cases, each of one JSON type, with no logic left
close    objects that are silent on other properties are closed
layout   cases become rules over JSON's terminals
lower    dead ends are pruned, and what remains unenforced is reported
"""
