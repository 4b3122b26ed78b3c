"""How many steps a writer may take now, so that all of them will be trained on."""

from dataclasses import dataclass

from millpond_replay.paths.store import PathStore
from millpond_replay.store import Request


@dataclass(frozen=True)
class Outlook:
    """What is wanted of a table, and what is on its way there."""

    request: Request  # of the sampler with the largest batches
    due: bool  # one more batch will be taken before the next version
    prefetched: int  # the size of the batches that samplers hold
    leases: list[tuple[int, int]]  # the lanes and length of each
    writers: int


def allowance(store: PathStore, outlook: Outlook, lanes: int, wanted: int, ahead: bool) -> int:
    """Steps a lane, from 0 to `wanted`. `ahead` says that the writer's last chunk is not here yet.

    Steps made now can be trained on in the batch that is due, and in one batch for each of the
    next `max_lag` versions. Credit covers what those batches lack, and no more.
    """
    settings, request = store.settings, outlook.request
    wanted = max(1, min(wanted, settings.capacity // lanes))

    def padded(lanes: int, length: int) -> int:
        return lanes * (length + -length % (request.length or 1))

    batch = request.size or padded(lanes, wanted) * outlook.writers
    here = store.supply(request, batch * (1 + (settings.max_lag or 0))) + outlook.prefetched
    supply = here + sum(padded(*lease) for lease in outlook.leases)
    # A sampler that takes all there is can go on with any amount.
    lacking = batch - supply if request.size or not here else -supply
    shortfall = lacking if outlook.due else -supply
    # Here a shorter chunk does not bring fewer ready steps, or fewer sequences.
    full_chunks = bool(settings.whole_episodes or request.length or not request.size)

    if settings.max_lag is None or (shortfall > 0 and full_chunks):
        length = wanted
    elif shortfall > 0:
        length = min(wanted, -(-shortfall // lanes))
    else:
        # Rounded down: a surplus would be one version too old when its turn came.
        spare = settings.max_lag * batch + shortfall
        length = wanted if padded(lanes, wanted) <= spare else max(spare, 0) // lanes
        if full_chunks and length < wanted:
            length = 0

    room = settings.capacity - store.held - sum(b * t for b, t in outlook.leases)
    if length * lanes > room:
        length = max(room // lanes, 1) if lacking > 0 else 0
    # The size of a shorter chunk depends on the skipped rows in the one on its way.
    return 0 if ahead and length < wanted else length
