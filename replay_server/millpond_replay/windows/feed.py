"""One window table's samplers. A batch is drawn for each that a sampler uses."""

from functools import partial
from typing import Any

from millpond_core.chunk import Chunk
from millpond_core.errors import MillpondError
from millpond_replay.feed import Feed
from millpond_replay.sessions import SamplerSession, log, on_failure
from millpond_replay.windows.store import WindowStore


class WindowFeed(Feed):
    store: WindowStore
    _waiting_for = ""

    def has_room(self, chunk: Chunk) -> bool:
        return self.store.has_room()

    def allowance(self, lanes: int, wanted: int, ahead: bool) -> int:
        most = max(self.store.settings.capacity // lanes, 1)
        return min(wanted, most) if self.store.has_room(self.promised) else 0

    def use(self, sampler: SamplerSession) -> None:
        if not sampler.held:
            raise MillpondError('"used" is for a batch that has been sent')
        self.store.consume(sampler.held.popleft()[1])

    def serve(self, now: float, finished: bool) -> None:
        while not finished and self._send_one():
            pass
        for sampler in [each for each in self.samplers if each.take]:
            self._answer(sampler, now, finished)
        waiting = (self.store.waiting_for(each.request) for each in self.samplers if not each.held)
        before, self._waiting_for = self._waiting_for, next(waiting, None) or ""
        if "above zero" in self._waiting_for and "above zero" not in before:
            log.warning("%s", self._waiting_for)

    def figures(self) -> dict[str, Any]:
        store, contents = self.store, self.store.contents
        ready, archives = (contents.index.ready, contents.archives) if contents else (0, {})
        fills = {mark: archive.held / archive.capacity for mark, archive in archives.items()}
        return super().figures() | {
            "open_steps": max(store.held - ready, 0),
            "ready_steps": ready,
            "sampled_steps": sum(store.served.values()) * store.settings.window,
            "served_windows": store.served,
            "archive_fill_ratio": dict.fromkeys(store.marks, 0.0) | fills,
            "marked_windows": contents.marked if contents else dict.fromkeys(store.marks, 0),
            "priority_updates": store.updates,
            "stale_updates": store.stale_updates,
            "limiter_waits": store.limiter.waits,
            "unscored_windows": contents.unscored if contents else 0,
            "waiting_for": self._waiting_for,
        }

    def _send_one(self) -> bool:
        """Samplers take turns, so that small batches cannot keep the limiter from a large one."""
        sampler = next((each for each in self.samplers if len(each.held) < each.prefetch), None)
        if sampler is None or not self.store.can_draw(sampler.request):
            return False
        self.samplers.remove(sampler)
        self.samplers.append(sampler)
        with on_failure(partial(self.detach, sampler)):
            batch, counts = self.store.draw(sampler.request)
            sampler.batches_sent += 1
            sampler.held.append((sampler.batches_sent, counts))
            sampler.peer.batch(sampler.batches_sent, batch, self.store.settings.compress)
        return True

    def _answer(self, sampler: SamplerSession, now: float, finished: bool) -> None:
        take, peer = sampler.take, sampler.peer
        assert take
        if sampler.held and sampler.held[0][0] == take.batch_id:
            self.use(sampler)
            peer.taken()
        elif sampler.held:
            peer.again()
        elif finished:
            self.detach(sampler, None)
        elif now >= take.deadline:
            turn = f'table "{self.store.name}" is waiting to serve another sampler first'
            reason = self.store.waiting_for(sampler.request) or turn
            peer.starved(f"{reason}; {len(self.writers)} writers are connected")
        else:
            return
        sampler.take = None
