"""The ranks of one learner, which train copies of one policy on parts of each batch."""

from millpond_learner.ranks.collectives import (
    copy_from_first,
    count,
    gathered,
    handed_out,
    largest,
    own,
    summed,
    total,
    weighted_means,
)
from millpond_learner.ranks.heartbeat import has_lost_one
from millpond_learner.ranks.meeting import joined

__all__ = [
    "copy_from_first",
    "count",
    "gathered",
    "handed_out",
    "has_lost_one",
    "joined",
    "largest",
    "own",
    "summed",
    "total",
    "weighted_means",
]
