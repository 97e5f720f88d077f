import numpy as np
from in_process import VOCAB

from maskd.automaton.tokens import classes
from maskd.grammar.regular import algebra


def test_a_classifier_forgets_the_states_of_old_terminals(monkeypatch):
    monkeypatch.setattr(classes, "_MAX_WALKER_STATES", 20)
    classifier = classes.Classifier(VOCAB)
    for number in range(100, 200):
        found = classifier.classify((algebra.literal(f"k{number}"),), frozenset())
        allowed = np.flatnonzero(found.outcomes.take(found.class_row.classes))
        assert [VOCAB.tokens[token] for token in allowed] == [b"k"]
        assert classifier._walker.size < 30
