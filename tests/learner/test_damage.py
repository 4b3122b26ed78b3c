"""A policy or a checkpoint that is not as it was written never loads, and its error has a cure."""

import random
import shutil

import pytest
import torch

from millpond import ConfigError, MillpondError, load_policy, train
from millpond_core.policies.files.policy_file import save_policy
from millpond_learner.saving.checkpoint import (
    load_checkpoint,
    load_newest_checkpoint,
    save_checkpoint,
)
from support import ROOT

OLD_RUN = ROOT / "tests/cases/run-format-1"
NEWEST, PREVIOUS = "checkpoint.safetensors", "checkpoint.previous.safetensors"


def overwrite(path, start, data):
    whole = path.read_bytes()
    path.write_bytes(whole[:start] + data + whole[start + len(data) :])


def save_number(folder, number):
    state = {"number": number, "weights": torch.ones(10_000)}
    save_checkpoint(state, folder / NEWEST, previous=folder / PREVIOUS)


@pytest.mark.parametrize("load", [load_policy, load_checkpoint])
def test_a_change_to_any_byte_is_noticed(load, tmp_path):
    path, policy = tmp_path / "file", load_policy(OLD_RUN)
    if load is load_policy:
        save_policy(policy, path)
    else:
        save_checkpoint({"policy": policy.state_dict(), "steps": 12}, path)
    whole = path.read_bytes()
    for position in random.Random(0).sample(range(len(whole)), 300):
        # No such change turns one kind of space in the header into another.
        path.write_bytes(whole)
        overwrite(path, position, bytes([whole[position] ^ 1]))
        with pytest.raises(MillpondError):
            load(path)


def test_the_checkpoint_before_stands_in_for_one_with_16_kb_of_zeros(tmp_path, caplog):
    assert load_newest_checkpoint(tmp_path) is None
    for number in (1, 2, 3):
        save_number(tmp_path, number)
    assert load_newest_checkpoint(tmp_path)["number"] == 3
    overwrite(tmp_path / NEWEST, 20_000, bytes(16_384))
    assert load_newest_checkpoint(tmp_path)["number"] == 2
    assert f"(its checksum is wrong); going back to {PREVIOUS}" in caplog.text
    # The damaged file does not then push the sound one out.
    save_number(tmp_path, 4)
    assert load_checkpoint(tmp_path / PREVIOUS)["number"] == 2


def test_with_both_damaged_the_error_has_the_cure_and_neither_is_touched(tmp_path):
    for number in (1, 2):
        save_number(tmp_path, number)
    (tmp_path / NEWEST).write_bytes(b"")
    overwrite(tmp_path / PREVIOUS, 20_000, bytes(8))
    with pytest.raises(MillpondError, match="Put a copy in its place, or start a new run"):
        load_newest_checkpoint(tmp_path)
    assert {each.name for each in tmp_path.iterdir()} == {NEWEST, PREVIOUS}


@pytest.mark.parametrize("key", [b"settings", b"spaces", b"observation"])
def test_damaged_metadata_of_a_format_with_no_checksum_is_named(key, tmp_path):
    path = shutil.copy(OLD_RUN / "policy.safetensors", tmp_path / "policy.safetensors")
    overwrite(path, path.read_bytes().index(key), b"?")
    with pytest.raises(MillpondError, match="is damaged.*put a copy in its place.*--until-return"):
        load_policy(path)


def test_a_damaged_config_of_a_run_is_named(tmp_path):
    run = shutil.copytree(ROOT / "tests/cases/resumable-format-1", tmp_path / "run")
    config = shutil.copy(run / "config.toml", tmp_path / "original.toml")
    overwrite(run / "config.toml", 100, bytes(64))
    with pytest.raises(ConfigError, match="put the config that the run was started with in its"):
        train(config, out=run)
