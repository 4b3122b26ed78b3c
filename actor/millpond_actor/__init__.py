"""The actor service, which steps environments with the newest policy and writes the steps.

`loop` joins a run. Its `Rollout` gathers chunks from a `Driver`, which lets a policy act in a
`Vector`. `environments` makes that vector from a name, with one of the `adapters`.

`settings`, `heartbeat`, `environments`, `adapters` and `vectors` must not import torch, because
config checks, the watchdog and worker processes use them.
"""
