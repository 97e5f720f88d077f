"""Finding, in a plug-in's source, the engine's names that it overrides or assigns.

If the engine renames one of those, nothing fails by itself, so the start-up check has to list it.
"""

import ast
from pathlib import Path

from maskd_client._step.token_log import TokenLog


def unlisted(plugin, bases):
    """`bases` are the engine's classes that the plug-in's own subclass, or are mixed into."""
    files = sorted(Path(plugin.__file__).parent.glob("*.py"))
    trees = [ast.parse(file.read_text()) for file in files]
    classes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    inside = {node for kind in classes for node in ast.walk(kind)}
    stores = [node for tree in trees for node in ast.walk(tree) if _is_stored(node)]
    own_stores = {n for n in stores if n in inside and ast.unparse(n.value) == "self"}
    own = {node.attr for node in own_stores} | {*TokenLog.__slots__}
    own |= {ast.unparse(n.target) for k in classes for n in k.body if isinstance(n, ast.AnnAssign)}
    assigned = {node.attr for node in stores if node not in own_stores} - own

    defined = {node.attr for node in own_stores}
    for kind in classes:
        for node in kind.body if kind.bases else ():
            if isinstance(node, ast.FunctionDef):
                defined.add(node.name)
            elif isinstance(node, ast.Assign):
                defined.update(map(ast.unparse, node.targets))
    overridden = {name for name in defined if any(hasattr(base, name) for base in bases)}
    # A method that only another version has.
    overridden |= {
        node.attr
        for node in inside
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "super()"
    }

    # From the source, since some are listed for other versions only.
    tables = trees[[file.name for file in files].index("_versions.py")]
    listed = {
        hook.partition("(")[0].rpartition(".")[2]
        for node in ast.walk(tables)
        if isinstance(node, ast.Constant)
        for hook in str(node.value).split()
    }
    missing = (assigned | overridden) - listed
    return sorted(name for name in missing if not name.startswith(("maskd", "__")))


def _is_stored(node):
    return isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
