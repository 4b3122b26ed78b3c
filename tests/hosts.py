"""Hosts on this machine: network namespaces, joined by a bridge. They need root."""

import os
from contextlib import ExitStack, contextmanager

from deployment import output_of

HOSTS = {"head": "10.77.0.1", "learner": "10.77.0.2", "one": "10.77.0.3", "two": "10.77.0.4"}


def _space(host):
    return f"millpond-{os.getpid()}-{host}"


def _ip(host, command):
    output_of("ip", "-n", _space(host), *command.split())


@contextmanager
def network():
    """By host, the words that run a command there."""
    with ExitStack() as stack:
        for host in ("switch", *HOSTS):
            output_of("ip", "netns", "add", _space(host))
            stack.callback(output_of, "ip", "netns", "delete", _space(host))
        _ip("switch", "link add name lan up type bridge")
        for host, address in HOSTS.items():
            _ip("switch", f"link add name {host} type veth peer name eth0 netns {_space(host)}")
            _ip("switch", f"link set dev {host} master lan up")
            _ip(host, f"address add {address}/24 dev eth0")
            _ip(host, "link set eth0 up")
            _ip(host, "link set lo up")
        yield {host: ("ip", "netns", "exec", _space(host)) for host in HOSTS}


@contextmanager
def dropping_packets(host):
    """At the switch, so that the host's own link stays up and nobody is told."""
    _ip("switch", f"link set dev {host} nomaster")
    yield
    _ip("switch", f"link set dev {host} master lan")
