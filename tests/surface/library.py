"""Facts about the Python API: `millpond.__all__`, and the objects that its calls return."""

import inspect
from collections.abc import Mapping

import gymnasium
import numpy as np
import pydantic
import torch

import millpond
from surface import requirement

FOREIGN_BASES = {
    "Exception": Exception,
    "Mapping": Mapping,
    "gymnasium.Wrapper": gymnasium.Wrapper,
    "gymnasium.spaces.Dict": gymnasium.spaces.Dict,
    "pydantic.BaseModel": pydantic.BaseModel,
    "torch.nn.Module": torch.nn.Module,
}
# Syntax calls these methods, so the names of their parameters do not matter.
SPECIAL_METHODS = {"__enter__", "__exit__", "__getitem__", "__iter__", "__len__", "__next__"}


def facts(server_keys):
    """`server_keys` is a config's [server] section, whose keys are also keywords of `Server`."""
    public = {name: getattr(millpond, name) for name in millpond.__all__}
    classes = {name: each for name, each in public.items() if inspect.isclass(each)}
    for name, each in public.items():
        yield f"python {name} is public"
        if name not in classes or _has_own_constructor(each):
            yield from _signature_facts(name, each)
    for name, kind in classes.items():
        for base_name, base in (classes | FOREIGN_BASES).items():
            if base is not kind and issubclass(kind, base):
                yield f"python {name} is a subclass of {base_name}"
        yield from _member_facts(name, kind, _class_members(kind))
    yield from _plugin_base_facts()
    yield from _service_facts(server_keys)
    yield from _vector_facts()


def _plugin_base_facts():
    """Covers the attributes that constructors set, which a class alone does not show."""
    space = gymnasium.spaces.Discrete(2)
    policy = millpond.Policy(space, space, millpond.PolicySettings())
    scorer = millpond.Scorer()
    yield from _object_facts("Policy", policy, inherited=vars(torch.nn.Module()))
    yield from _object_facts("Algorithm", millpond.Algorithm(policy, millpond.LearnerSettings()))
    yield from _object_facts("Scorer", scorer)
    yield from _object_facts("EnvError", millpond.EnvError("failed"))
    branching = millpond.Branching({"wait": space})
    yield from _object_facts("Branching", branching, inherited=vars(gymnasium.spaces.Dict()))
    yield f"python Policy.reads defaults to {policy.reads!r}"
    yield f"python Scorer.reads defaults to {scorer.reads!r}"
    yield f"python Scorer.marks defaults to {scorer.marks!r}"


def _service_facts(server_keys):
    tables = [millpond.PathTable("paths"), millpond.WindowTable("windows", 100)]
    ends = np.ones((1, 1), bool)
    with (
        millpond.Server(tables, "127.0.0.1:0", **server_keys) as server,
        millpond.Client(server.address) as client,
        client.writer(["paths", "windows"]) as writer,
    ):
        for key in server_keys:
            yield f"python Server({key}) may be given by keyword"
        writer.write({"reward": np.ones((1, 1)), "terminated": ends, "truncated": ends})
        writer.flush()
        client.publish({"weight": torch.zeros(1)})
        yield from _object_facts("Server", server)
        yield from _object_facts("Client", client)
        yield from _object_facts("Writer", writer)
        yield from _object_facts("<policy version>", next(client.watch()))
        for table, kind in zip(tables, ("path", "window"), strict=True):
            with client.sample(table.name, 1, timeout=60) as sampler:
                batch = next(sampler)
                yield from _object_facts(f"{kind.title()}Table", table)
                yield from _object_facts("Sampler", sampler)
                yield from _object_facts("Batch", batch)
                yield from _object_facts(f"<{kind} batch>.info", batch.info)


def _vector_facts():
    with (
        millpond.make_vector("CartPole-v1", 2) as native,
        millpond.make_vector("CartPole-v1", 2, runner="sequential") as sequential,
    ):
        # What only one kind of vector has is no part of the interface.
        yield from set(_object_facts("<vector>", native)) & set(
            _object_facts("<vector>", sequential)
        )
        native.reset(seed=0)
        yield from _object_facts("<vector>.step()", native.step(np.zeros(2, np.int64)))
        yield from _object_facts("<vector>.spaces", native.spaces)
        yield from _object_facts("<vector>.identity", native.identity)


def _object_facts(subject, live, inherited=()):
    attributes = {name for name in getattr(live, "__dict__", ()) if not name.startswith("_")}
    members = _class_members(type(live)) | (attributes - set(inherited))
    yield from _member_facts(subject, type(live), members)
    if isinstance(live, tuple):
        for place, name in enumerate(live._fields, 1):
            yield f"python {subject} unpacks {name} at position {place}"


def _class_members(kind):
    """Returns the public names that Millpond's own classes in the hierarchy define."""
    names = set()
    for base in filter(_is_ours, kind.__mro__):
        names |= {*vars(base), *inspect.get_annotations(base)}
    if issubclass(kind, pydantic.BaseModel):
        names -= set(dir(pydantic.BaseModel))  # pydantic copies some of its own into each model
    return {name for name in names if not name.startswith("_") or name in SPECIAL_METHODS}


def _member_facts(subject, kind, names):
    for name in names:
        yield f"python {subject} has {name}"
        member = getattr(kind, name, None)
        if callable(member) and not inspect.isclass(member) and name not in SPECIAL_METHODS:
            yield from _signature_facts(f"{subject}.{name}", member)


def _signature_facts(subject, function):
    parameters = [
        each
        for each in inspect.signature(function).parameters.values()
        if each.name != "self" and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    required = [each.name for each in parameters if each.default is each.empty]
    yield requirement(f"python {subject}()", required)
    for place, each in enumerate(parameters, 1):
        parameter = f"python {subject}({each.name})"
        if each.kind != each.KEYWORD_ONLY:
            yield f"{parameter} may be given at position {place}"
        if each.kind != each.POSITIONAL_ONLY:
            yield f"{parameter} may be given by keyword"
        if each.default is not each.empty:
            default = "a function" if callable(each.default) else repr(each.default)
            yield f"{parameter} defaults to {default}"


def _has_own_constructor(kind):
    """A pydantic model's constructor is made from its fields, so it counts."""
    owners = [base for base in kind.__mro__ if "__init__" in vars(base)]
    return _is_ours(owners[0]) or issubclass(kind, pydantic.BaseModel)


def _is_ours(kind):
    return kind.__module__.startswith("millpond")
