"""The files of a run's folder."""

from collections.abc import Mapping
from typing import Any

CHECKPOINT = "checkpoint.safetensors"
CONFIG = "config.toml"
CURVE = "learning-curve.png"
ENVIRONMENT = "environment.json"
LEDGER = "replay-ledger.json"
METRICS = "metrics.jsonl"
POLICY = "policy.safetensors"
SNAPSHOTS = "snapshots"
SUMMARY = "summary.json"
TENSORBOARD = "tensorboard"
SERVER_STATUS = "replay-server.json"

FORMAT_VERSION = 1
"""Of the config and of the JSON files. The other files have versions of their own."""


def describe(line: Mapping[str, Any]) -> str:
    """A line of metrics.jsonl, for a person."""
    rate, mean_return = line["steps_per_second"], line["mean_return"]
    return (
        f"steps {line['env_steps']:,}  steps/s {'-' if rate is None else f'{rate:,.0f}'}  "
        f"return {'-' if mean_return is None else f'{mean_return:.1f}'}  "
        f"fill {line['fill_ratio']:.0%}  lag {line['policy_lag']:.1f}"
    )
