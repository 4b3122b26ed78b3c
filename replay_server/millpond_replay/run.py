"""Which changes to the run a server takes."""

from millpond_core.errors import MillpondError, ServerUnavailableError
from millpond_core.proto import replay_pb2 as pb


def merge(run: pb.Run, change: pb.Run) -> None:
    """Of all but `finished`. A change that is refused changes nothing."""
    if change.fingerprint and not (run.fingerprint or change.settings):
        raise ServerUnavailableError("it is waiting for the run's learner")
    if change.fingerprint and run.fingerprint:
        same_run = change.fingerprint == run.fingerprint
    else:
        same_run = not (run.settings and change.settings) or run.settings == change.settings
    if not same_run:
        raise MillpondError(
            "this server has a run with other settings; for a new run, start it with another --out"
        )
    if change.HasField("environment") and run.HasField("environment"):
        for part in ("id", "version", "config_hash"):
            ours, theirs = getattr(run.environment, part), getattr(change.environment, part)
            if ours != theirs:
                raise MillpondError(
                    f"this environment has {part} {theirs!r}, but the run's has {ours!r}"
                )
    if run.spaces and change.spaces and run.spaces != change.spaces:
        raise MillpondError("this actor's observation or action space is not that of the run")
    if change.HasField("environment") and not run.HasField("environment"):
        run.environment.CopyFrom(change.environment)
    for part in ("settings", "spaces", "fingerprint"):
        setattr(run, part, getattr(change, part) or getattr(run, part))
