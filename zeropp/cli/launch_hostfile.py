"""The nodes that a hostfile names, less those that the launcher's flags leave out."""

import re
from pathlib import Path
from typing import NamedTuple

from zeropp.errors import UsageError


class Node(NamedTuple):
    host: str
    ranks: int
    gpus: list[int] | None = None  # set where a flag chooses among the node's GPUs


def meaningful_lines(path: Path) -> list[tuple[str, str]]:
    """The place and the text of each line that is neither blank nor a comment."""
    try:
        lines = [line.strip() for line in path.read_text("utf-8-sig").split("\n")]
    except (OSError, UnicodeError) as error:
        raise UsageError(f"{path} cannot be read: {error}") from error
    numbered = enumerate(lines, start=1)
    return [(f"Line {n} of {path}", line) for n, line in numbered if line[:1] not in ("", "#")]


def read_hostfile(path: str) -> list[Node]:
    nodes: dict[str, Node] = {}
    for place, line in meaningful_lines(Path(path)):
        # A name may not start with "-", which ssh would take for an option.
        found = re.fullmatch(r"(\w[\w.@:-]*)\s+slots=([1-9]\d*)\s*(#.*)?", line)
        if not found:
            raise UsageError(
                f"{place} is {line!r}. Write a host and its number of GPUs, as in `gpu08 slots=8`."
            )
        if found[1] in nodes:
            raise UsageError(f"{place} names {found[1]} again. Give each host one line.")
        nodes[found[1]] = Node(found[1], int(found[2]))
    if not nodes:
        raise UsageError(f"{path} names no host. Give each a line such as `gpu08 slots=8`.")
    return list(nodes.values())


def select(nodes: list[Node], flag: str, selection: str) -> list[Node]:
    """Apply `--include` or `--exclude`. The nodes keep the hostfile's order."""
    named = _named_slots({node.host: node.ranks for node in nodes}, flag, selection)
    kept = []
    for node in nodes:
        listed = named.get(node.host, set())
        gpus = [slot for slot in range(node.ranks) if (slot in listed) == (flag == "--include")]
        if gpus:
            kept.append(node if len(gpus) == node.ranks else Node(node.host, len(gpus), gpus))
    if not kept:
        raise UsageError(f"{flag} {selection} leaves no GPU to run on.")
    return kept


def _named_slots(slots: dict[str, int], flag: str, selection: str) -> dict[str, set[int]]:
    """`gpu08@gpu09:0,2` means all of gpu08 and two GPUs of gpu09."""
    named: dict[str, set[int]] = {}
    for entry in selection.split("@"):
        found = re.fullmatch(r"([^:]+)(?::(\d+(?:,\d+)*))?", entry)
        if not found or found[1] not in slots:
            raise UsageError(
                f"{flag} has {entry!r}, which is not HOST or HOST:0,1 for a host of the hostfile "
                f"({', '.join(slots)}). Put @ between hosts."
            )
        host, count = found[1], slots[found[1]]
        listed = set(map(int, found[2].split(",")) if found[2] else range(count))
        if max(listed) >= count:
            raise UsageError(
                f"{flag} names GPU {max(listed)} of {host}, which has slots 0 to {count - 1}."
            )
        named.setdefault(host, set()).update(listed)
    return named


def limit(nodes: list[Node], num_nodes: int | None, num_gpus: int | None) -> list[Node]:
    """Apply `--num_nodes` and `--num_gpus`, which take the first of each."""
    if num_nodes is not None and not 1 <= num_nodes <= len(nodes):
        raise UsageError(f"--num_nodes is {num_nodes}, but there are {len(nodes)} to choose from.")
    nodes = nodes[:num_nodes]
    if num_gpus is None:
        return nodes
    for node in nodes:
        if not 1 <= num_gpus <= node.ranks:
            raise UsageError(f"--num_gpus is {num_gpus}, but {node.host} has slots={node.ranks}.")
    return [Node(node.host, num_gpus) for node in nodes]
