"""Describes what users can rely on, as one fact a line.

`python -m surface`, with tests/ on the PYTHONPATH, prints the facts that are true today.
At a release, save them as tests/cases/surface-COMMIT.txt, and never regenerate that file.
The wording of a fact is frozen too, because the saved lines are compared with today's as text.

Everything here goes through public names, commands and live objects, so internals are free to move.
"""

REQUIRES = " requires no more than: "
"""Marks the one kind of fact that stays true when its list gets shorter."""


def requirement(subject, names):
    """States what a caller must give, so that a new required parameter counts as a break."""
    return f"{subject}{REQUIRES}{', '.join(names) or 'nothing'}"


def no_longer_true(released, today):
    """Returns the released facts that today's facts do not bear out."""
    required_today = dict(_parse_requirement(fact) for fact in today if REQUIRES in fact)

    def holds(fact):
        if REQUIRES not in fact:
            return fact in today
        subject, names = _parse_requirement(fact)
        return subject in required_today and required_today[subject] <= names

    return [fact for fact in released if not holds(fact)]


def _parse_requirement(fact):
    subject, names = fact.split(REQUIRES)
    return subject, set(names.split(", ")) - {"nothing"}
