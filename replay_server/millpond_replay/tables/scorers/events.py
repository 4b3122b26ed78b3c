"""A scorer for any environment: rewards and episode ends are the events."""

import torch
from torch import Tensor

from millpond_core.data.batch import Batch
from millpond_core.tensors.selector import field_of, select
from millpond_replay.tables.scorers.base import Scorer
from millpond_replay.tables.scorers.settings import EventSettings


class EventScorer(Scorer):
    """The rank is the number of notable rewards, plus 4 if the episode ends in the window."""

    Settings = EventSettings
    settings: EventSettings

    def __init__(self, settings: EventSettings) -> None:
        super().__init__(settings)
        rewards = [field_of(settings.reward)] if settings.reward else []
        self.reads = ("terminated", "truncated", *rewards)

    def score(self, windows: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        settings = self.settings
        events = torch.zeros_like(windows.info.mask)
        if settings.reward:
            reward = select(windows, settings.reward).double()
            if settings.reward_above is not None:
                events |= (reward > settings.reward_above).any(2)
            if settings.reward_below is not None:
                events |= (reward < settings.reward_below).any(2)
        ended = windows["terminated"] | (windows["truncated"] & settings.truncations)
        rank = (events & windows.info.mask).sum(1) + 4 * ended.any(1)
        return rank, {"rare": rank > 0}
