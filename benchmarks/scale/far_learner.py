"""The rate that a learner keeps when it is 25 ms away from its server, in each direction.

The near learner has its preset's settings. The far one has those that docs/scaling.md advises.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
from contextlib import ExitStack

from runs import COMMAND, address_of, service, steady_rate
from slow_link import SlowLink

DELAY_SECONDS = 0.025
# Each has the steps to train on, and the settings for the link.
CASES = {
    "cartpole": (300_000, ["learners.main.prefetch=6", "tables.paths.max_lag=8"]),
    "cartpole-dqn": (150_000, ["learners.main.prefetch=32", "tables.windows.tolerance=65536"]),
}


def rate(preset: str, is_far: bool) -> float:
    steps, advised = CASES[preset]
    config = [preset, f"--steps={steps}", *(f"--set={each}" for each in advised if is_far)]
    with ExitStack() as stack:
        out = stack.enter_context(tempfile.TemporaryDirectory())
        open_to_a_tunnel = "--listen=127.0.0.1:0", "--insecure"
        server = stack.enter_context(service("replay-server", *config, *open_to_a_tunnel))
        address = address_of(server)
        stack.enter_context(service("actor", f"--server={address}"))
        if is_far:
            address = stack.enter_context(SlowLink(address, DELAY_SECONDS)).address
        learner = [*COMMAND, "learner", *config, f"--server={address}", f"--out={out}"]
        variables = os.environ | {"MILLPOND_SHARED_MEMORY": str(not is_far)}
        subprocess.run(learner, check=True, capture_output=True, env=variables)
        return steady_rate(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CASES)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for preset in [args.only] if args.only else CASES:
        shares = []
        for _ in range(args.rounds):
            near, far = rate(preset, is_far=False), rate(preset, is_far=True)
            print(f"{preset}: {near:,.0f} steps/s near the server, {far:,.0f} far", flush=True)
            shares.append(far / near)
        print(f"{preset} keeps {statistics.median(shares):.0%} of its rate; the target is 80%")


if __name__ == "__main__":
    main()
