"""What a window table asks of a scorer."""

import re
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor

from millpond_core.data.batch import Batch
from millpond_core.data.spec import Field
from millpond_core.data.tree import KeyPath, nest
from millpond_core.errors import ConfigError, MillpondError
from millpond_replay.tables.scorers.settings import EVENT, RING, SCORERS, ScorerSettings


class Scorer:
    """Ranks and marks windows, each once, when it becomes ready.

    ```
    class Falls(Scorer):
        def score(self, windows):
            fell = windows["terminated"].any(dim=1)
            return fell.float(), {"rare": fell}
    ```

    Args:
        settings: An instance of its `Settings`; by default one with every default.

    Attributes:
        Settings: The pydantic model of its config section, a subclass of `ScorerSettings`.
        marks: The names of its marks. The table has an archive for each.
        reads: The fields that `score` needs. None gathers them all.
    """

    Settings: ClassVar[type[ScorerSettings]] = ScorerSettings
    marks: Sequence[str] = ("rare",)
    reads: Sequence[str] | None = None

    def __init__(self, settings: Any = None) -> None:
        self.settings = self.Settings() if settings is None else settings

    def score(self, windows: Batch) -> tuple[Tensor, Mapping[str, Tensor]]:
        """Scores windows that have just become ready.

        Args:
            windows: Fields of [N, window, ...] on the table's device. `windows.info.mask` is
                [N, window], and false on padding and on censored steps.

        Returns:
            An [N] rank, by which the source "event" chooses; and for each mark, [N] flags.
        """
        raise NotImplementedError(f"{type(self).__name__} must define score()")


def make_scorer(section: Mapping[str, Any]) -> Scorer:
    """Makes the scorer that a [tables.NAME.scorer] section describes."""
    settings = SCORERS.parse(section, "scorer")
    scorer: Scorer = SCORERS.load(settings.kind)(settings)
    return scorer


def marks_of(scorer: Scorer) -> tuple[str, ...]:
    """Returns a scorer's marks, or raises `ConfigError` if they could not name archives."""
    marks = scorer.marks
    named = not isinstance(marks, str) and all(re.fullmatch(r"[\w-]+", str(m)) for m in marks)
    if not named or len({*marks, RING, EVENT}) != len(marks) + 2:
        raise ConfigError(
            f'the marks of a scorer are a tuple of distinct words, but for "{RING}" and "{EVENT}"; '
            f"{type(scorer).__name__} has {marks!r}"
        )
    return tuple(marks)


@torch.no_grad()
def run_scorer(
    scorer: Scorer, columns: dict[KeyPath, Tensor], mask: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """Scores windows, and checks that the result has a rank and each mark for each of them."""
    rank, marks = scorer.score(Batch(nest(columns), SimpleNamespace(mask=mask)))
    if set(marks) != set(scorer.marks):
        raise MillpondError(f"it gave the marks {[*marks]}, but its `marks` are {[*scorer.marks]}")
    for name, each in {"rank": rank, **marks}.items():
        if each.shape != mask.shape[:1]:
            raise MillpondError(f"for {len(mask)} windows its {name} has shape {[*each.shape]}")
    flags = {mark: each.to(mask.device, torch.bool) for mark, each in marks.items()}
    return rank.to(mask.device, torch.float32).nan_to_num(0.0), flags


def try_scorer(
    scorer: Scorer, fields: Mapping[KeyPath, Field], window: int, device: torch.device
) -> None:
    """Scores two windows of zeros, so that a fault shows before anything is stored."""
    columns = {
        path: torch.zeros(
            (2, window, *field.shape), dtype=getattr(torch, field.dtype), device=device
        )
        for path, field in fields.items()
    }
    try:
        run_scorer(scorer, columns, torch.ones((2, window), dtype=torch.bool, device=device))
    except Exception as error:
        reason = str(error) if isinstance(error, MillpondError) else repr(error)
        raise ConfigError(f"scorer {type(scorer).__name__} cannot score: {reason}") from error
