from millpond import sources
from millpond.config import Config
from millpond_core.policies.base import make_policy
from millpond_core.proto import replay_pb2 as pb
from millpond_core.spaces import Spaces
from support import eventually


def test_replicas_of_one_command_take_different_trajectories(serve, launch):
    client = serve(max_lag=0)
    config = Config.parse(sources.read("cartpole", {"env.lanes": 4}))
    client._connection.update_run(pb.Run(settings=config.assignment.to_json()))
    batches = client.sample("paths", 2 * 4 * 32, length=32, timeout=60)
    for _ in range(2):
        launch("actor", "--server", client.server.address)
    eventually(lambda: client.status()["waiting_actors"] == 2)
    spaces = Spaces.from_json(client._connection.wait_for_run(lambda run: run.spaces).spaces)
    client.publish(make_policy(config.policy, spaces).state_dict())
    batch = next(batches)
    assert [actor["steps"] for actor in client.status()["fleet"].values()] == [128, 128]
    assert len(batch["obs"][0].unique(dim=0)) == len(batch["action"].T.unique(dim=0)) == 8
