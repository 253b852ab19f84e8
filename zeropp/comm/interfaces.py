"""This host's addresses, and the network interface on which gloo listens."""

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
from pathlib import Path

from zeropp import log

_SIOCGIFFLAGS, _SIOCGIFADDR, _IFF_RUNNING = 0x8913, 0x8915, 0x40
_LOCAL_ONLY = ("lo", "docker", "virbr", "br-")


def resolve(host: str) -> str | None:
    """An address of `host`, IPv4 if it has one."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError):
        return None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def is_own(host: str) -> bool:
    address = resolve(host)
    if address is None:
        return False
    return ipaddress.ip_address(address).is_loopback or _source_for(address) == address


def address_seen_from(host: str, peer: str) -> str:
    """Return an address of `host` to give to `peer`, which may not resolve the same names."""
    address = resolve(host)
    if address is None:
        return host
    if not ipaddress.ip_address(address).is_loopback:
        return address
    # `host` is this machine, so find which of its addresses routes to the peer.
    peer_address = resolve(peer)
    return (peer_address and _source_for(peer_address)) or socket.gethostname()


def _source_for(address: str) -> str | None:
    """The address from which this host would send to `address`."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # for UDP this looks up the route, and sends nothing
        return str(probe.getsockname()[0])
    return None


def _interfaces() -> dict[str, list[str]]:
    """The addresses of each interface that is running and has any."""
    ipv6 = Path("/proc/net/if_inet6")
    rows = [line.split() for line in ipv6.read_text().splitlines()] if ipv6.exists() else []
    found: dict[str, list[str]] = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            request = struct.pack("40s", name.encode())
            ours = [ipaddress.IPv6Address(int(row[0], 16)) for row in rows if row[-1] == name]
            addresses = [str(address) for address in ours if not address.is_link_local]
            with contextlib.suppress(OSError):  # it has no IPv4 address
                addresses.append(socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, request)[20:24]))
            with contextlib.suppress(OSError):  # a container's interface can vanish meanwhile
                (flags,) = struct.unpack_from("H", fcntl.ioctl(probe, _SIOCGIFFLAGS, request), 16)
                if addresses and flags & _IFF_RUNNING:
                    found[name] = addresses
    return found


def gloo_address() -> str:
    """Where gloo listens: on its chosen interface, or else where the host's name points."""
    chosen = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    if addresses := _interfaces().get(chosen):
        return addresses[-1]  # IPv4, if it has one
    host = socket.gethostname()
    return (is_own(host) and resolve(host)) or "127.0.0.1"


def _allowed_by(setting: str, names: list[str]) -> list[str]:
    """Return the `names` that NCCL_SOCKET_IFNAME's `setting` allows.

    NCCL's syntax is a list of prefixes, or of whole names after `=`. A leading `^` excludes them.
    """
    rest = setting.removeprefix("^")
    entries = [entry.strip() for entry in rest.removeprefix("=").split(",") if entry.strip()]
    exact = rest.startswith("=")
    listed = [n for e in entries for n in names if (n == e if exact else n.startswith(e))]
    return [name for name in names if name not in listed] if setting.startswith("^") else listed


def choose_gloo_interface(master: str) -> None:
    """In a job of several nodes, put gloo on the interface that routes to `master`.

    By default gloo listens where the host's name points, which other nodes often cannot reach.
    """
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return
    interfaces = _interfaces()
    names = list(interfaces)
    if setting := os.environ.get("NCCL_SOCKET_IFNAME"):
        allowed = _allowed_by(setting, names)
        if not allowed:  # warn on any rank, not only rank 0: the nodes may differ
            log.logger.warning(
                f"NCCL_SOCKET_IFNAME={setting} leaves none of the interfaces of "
                f"{socket.gethostname()} ({', '.join(names)}), so gloo does not follow it."
            )
        names = allowed or names
    # On the master, its own name may resolve to loopback, which says nothing about the route. So
    # try the route to this host's name too.
    sources = [_source_for(a) for host in (master, socket.gethostname()) if (a := resolve(host))]
    routed = [n for source in sources for n in names if source in interfaces[n] and n != "lo"]
    ranked = routed or sorted(names, key=lambda name: (name.startswith(_LOCAL_ONLY), name == "lo"))
    if ranked:
        os.environ["GLOO_SOCKET_IFNAME"] = ranked[0]
        log.info(f"gloo uses the interface {ranked[0]}. Set GLOO_SOCKET_IFNAME to choose another.")
