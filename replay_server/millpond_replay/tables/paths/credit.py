"""How many steps a writer may take now, so that all of them will be trained on."""

from collections.abc import Callable

from millpond_replay.tables.paths.settings import PathSettings
from millpond_replay.tables.requests import Demand, Request


def allowance(
    settings: PathSettings,
    demand: Demand,
    *,
    lanes: int,
    wanted: int,
    ahead: bool,
    held: int,
    ready_size: Callable[[Request, int], int],
) -> int:
    """Returns the credit for a writer, from 0 to `wanted` steps of each of its lanes.

    Steps made now can be trained on in the batch that is due, and in one batch for each of the
    next `max_lag` versions. Credit covers what those batches lack, and no more.

    Take batches of 2,048 at `max_lag = 1`, with 3,000 steps held or promised. The batch that is due
    is covered, and the next lacks 1,096. So a writer of 64 lanes gets 17 steps for each.

    Args:
        settings: The table's settings.
        demand: What is wanted of the table, and what is on its way there.
        lanes: The writer's lanes.
        wanted: The steps of each lane that the writer asks for.
        ahead: Whether the writer's last chunk has yet to arrive.
        held: The steps that the table holds.
        ready_size: Gives how much of a request's batches the ready steps fill, up to a size.
    """
    if (request := demand.request) is None:
        return 0
    wanted = max(1, min(wanted, settings.capacity // lanes))

    def padded(lanes: int, length: int) -> int:
        """Returns how much of a batch such a chunk fills, since sequences come padded."""
        return lanes * (length + -length % (request.length or 1))

    batch_size = request.size or padded(lanes, wanted) * demand.writers
    in_table = ready_size(request, batch_size * (1 + (settings.max_lag or 0))) + demand.prefetched
    supply = in_table + sum(padded(*shape) * count for shape, count in demand.leases.items())
    next_batch_takes = batch_size
    if not request.size and in_table:
        next_batch_takes = 0  # A sampler that takes all there is needs no more once there is any.
    # Both of these are negative where there is a surplus, which then counts towards later batches.
    next_batch_lacks = next_batch_takes - supply
    shortfall = (next_batch_takes if demand.due else 0) - supply
    # In these cases a shorter chunk would not bring fewer ready steps, or fewer sequences.
    only_full_chunks = bool(settings.whole_episodes or request.length or not request.size)

    if settings.max_lag is None or (shortfall > 0 and only_full_chunks):
        length = wanted
    elif shortfall > 0:
        length = min(wanted, (shortfall + lanes - 1) // lanes)
    else:
        later_batches_lack = settings.max_lag * batch_size + shortfall
        if padded(lanes, wanted) <= later_batches_lack:
            length = wanted
        else:
            # This rounds down, since a surplus would be one version too old when its turn came.
            length = max(later_batches_lack, 0) // lanes
        if only_full_chunks and length < wanted:
            length = 0

    room = settings.capacity - held - demand.promised
    if length * lanes > room:
        length = max(room // lanes, 1) if next_batch_lacks > 0 else 0
    # The right size for a shorter chunk depends on the skipped rows of the one on its way.
    return 0 if ahead and length < wanted else length
