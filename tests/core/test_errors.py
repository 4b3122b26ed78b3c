"""An error has the same type through a server as in-process, by its code and not by its words."""

import numpy as np
import pytest

from millpond import Client, ConfigError, MillpondError, PathTable, WindowTable
from millpond_core.errors import PolicyTakenError, ServerFaultError
from support import WEIGHTS, chunk, store_of


def filled(kind):
    table = kind("t", 10, device="cpu")
    table.write(chunk(2, obs=np.zeros((2, 1, 100))))
    return table


@pytest.mark.parametrize(
    ("kind", "request_", "reason"),
    [
        (PathTable, {"size": 11}, "whose capacity is 10"),
        (PathTable, {"size": 2, "fields": "osb"}, 'no field "osb"'),
        (PathTable, {"size": 5, "length": 2}, "whole number of sequences"),
        (WindowTable, {"size": 4_000_000}, "server.max_message_bytes"),
        (WindowTable, {"size": 2, "shares": {"rare": 0.5}}, 'no source "rare"'),
        (WindowTable, {"size": 2, "beta": -1}, "beta must be"),
    ],
)
def test_a_wrong_request_is_a_config_error_either_way(kind, request_, reason, serve):
    table = filled(kind)
    with pytest.raises(ConfigError, match=reason):
        table.sample(**request_)
    with pytest.raises(ConfigError, match=reason):
        serve(table).sample("t", **request_)


@pytest.mark.parametrize(
    "call",
    [
        lambda client: client.writer("nope"),
        lambda client: client.sample("nope", 1),
        lambda client: client.top_priorities("nope", 1),
    ],
)
def test_an_unknown_table_is_a_config_error(call, serve):
    with pytest.raises(ConfigError, match='this server has no table "nope"'):
        call(serve())


def test_a_name_that_is_taken_has_a_type_of_its_own(serve):
    first = serve()
    first.publish(WEIGHTS)
    with Client(first.server.address) as second, pytest.raises(PolicyTakenError) as refusal:
        second.publish(WEIGHTS)
    assert refusal.value.code == "policy_taken"


@pytest.mark.parametrize(
    ("raised", "kind"),
    [
        (KeyError("x"), ServerFaultError),
        (MillpondError("the replay server failed, and has another publisher"), MillpondError),
    ],
)
def test_the_type_does_not_depend_on_the_words(raised, kind, serve, monkeypatch):
    def fail(*arguments):
        raise raised

    table = filled(PathTable)
    monkeypatch.setattr(store_of(table), "gather", fail)
    with pytest.raises(MillpondError) as refusal:
        next(serve(table).sample("t", 2))
    assert type(refusal.value) is kind
