"""From a schema to a grammar with no dead end, or to the reason why there is none."""

from typing import Any, NamedTuple

from maskd.grammar import cfg
from maskd.grammar.schema.builder import MAX_WHITESPACE
from maskd.grammar.schema.cases import Array, Goal, Object, Place
from maskd.grammar.schema.dialects import standard
from maskd.grammar.schema.document import Document
from maskd.grammar.schema.layout import Layout
from maskd.grammar.schema.read import Reader
from maskd.grammar.spec import CONTRADICTION, UNENFORCEABLE, XGRAMMAR, Problem, Refused, Spec


class Unsatisfiable(Refused):
    """No value satisfies the schema, or none that the layout can write."""


class Unchecked(Refused):
    """Not even a validator could check these keywords."""

    def __init__(self, problems: list[Problem]) -> None:
        super().__init__(problems[0])
        self.problems = problems


class Lowered(NamedTuple):
    root: cfg.Rule
    # Empty if every text of the grammar satisfies the schema.
    unenforced: tuple[Problem, ...]


def lower(schema: Any, spec: Spec, max_whitespace: int = MAX_WHITESPACE) -> Lowered:
    """Takes its options from `spec`. Raises Refused."""
    lowered = lower_with(standard(schema), layout := Layout(spec, max_whitespace))
    layout.mark_lone_strings()
    return lowered


def is_coarse(spec: Spec) -> bool:
    """Whether xgrammar may have to compile it, which pays for each state of a string."""
    return spec.backend == XGRAMMAR or spec.plain_rules


def lower_with(schema: Any, layout: Layout) -> Lowered:
    """A standard schema in the syntax of a new layout, which holds the options. Raises Refused."""
    document = Document(schema)
    goal = ((Reader(document, is_coarse(layout.spec)).root(), True),)
    root = layout.grammar(goal)
    finite = cfg.finite_rules(root)
    if root not in finite:
        raise Unsatisfiable(_why_unsatisfiable(goal, root, finite, layout, document))
    cfg.prune(finite)

    if not layout.gaps:
        return Lowered(root, ())
    gaps = [layout.gaps[rule] for rule in cfg.reachable(root) if rule in layout.gaps]
    if fatal := [document.problem(gap.place, gap.reason) for gap in gaps if gap.fatal]:
        raise Unchecked(list(dict.fromkeys(fatal)))
    problems = tuple(dict.fromkeys(document.problem(gap.place, gap.reason) for gap in gaps))
    if problems and not layout.spec.best_effort:
        raise Refused(problems[0]._replace(cause=UNENFORCEABLE))
    return Lowered(root, problems)


def _why_unsatisfiable(
    goal: Goal, root: cfg.Rule, finite: set[cfg.Rule], layout: Layout, document: Document
) -> Problem:
    """Follows the members that are needed and impossible, to a contradiction or round a cycle."""
    # A rule that the layout never used, such as that of an item under `contains`, says nothing.
    seen, endless = set(), set(cfg.reachable(root)) - finite
    while (rule := layout.value(goal)) not in seen:
        seen.add(rule)
        members: list[Goal] = []
        for case in layout.cases(goal):
            if isinstance(case, Object):
                members += case.goals(case.required, surely=False).values()
            elif isinstance(case, Array):
                members += map(case.item, range(min(case.low, len(case.prefix) + 1)))
        impossible = [
            m for m in members if m and (layout.value(m) in endless or not layout.cases(m))
        ]
        if not impossible:
            place = layout.solver.blame.get(goal, goal[0][0].place)
            reason = "no value can satisfy it together with the keywords around it; loosen one"
            return document.problem(place, reason)._replace(cause=CONTRADICTION)
        goal = impossible[0]
    schema = goal[0][0].place.schema
    reason = "a document can never finish, since it must contain itself; make this part optional"
    return document.problem(Place(schema, "$ref" if "$ref" in schema else ""), reason)
