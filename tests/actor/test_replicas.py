"""Several actors that are started by the same command."""

from millpond.config import sources
from millpond.config.config import Config
from millpond_core.policies.base import make_policy
from millpond_core.policies.spaces.supported import Spaces
from support import eventually


def test_replicas_of_one_command_take_different_trajectories(serve, launch):
    client = serve(max_lag=0)
    config = Config.parse(sources.read("cartpole", {"env.lanes": 4}))
    client.announce(config.assignment.to_json())
    batches = client.sample("paths", 2 * 4 * 32, length=32, timeout=60)
    for _ in range(2):
        launch("actor", "--server", client.server.address)
    eventually(lambda: client.status()["waiting_actors"] == 2)
    spaces = Spaces.from_json(client.wait_for_environment().spaces)
    client.publish(make_policy(config.policy, spaces).state_dict())
    batch = next(batches)
    assert [actor["steps"] for actor in client.status()["fleet"].values()] == [128, 128]
    assert len(batch["obs"][0].unique(dim=0)) == len(batch["action"].T.unique(dim=0)) == 8
