"""The recent rates of the status."""

from types import SimpleNamespace

from flow_rig import Rig
from millpond_replay.monitor.status import Monitor
from support import chunk


def test_rates_are_of_the_last_ten_seconds():
    rig = Rig()
    snapshots = SimpleNamespace(taken=0, failed=0, newest_at=None)
    monitor = Monitor(rig.broker, SimpleNamespace(busy_seconds=0.0), snapshots, lambda: 0)
    writer, sampler = rig.writer(), rig.sampler(3)
    for steps in [100] * 5 + [7] * 10:
        monitor.remember()
        writer.write(chunk(steps))
        sampler.next()
        rig.wait(1)
    table = monitor.read().tables["paths"]
    assert (table.insert_rate, table.sample_rate) == (7, 3)
