"""The bytes that a call of NCCL's puts on one rank's links."""


def loads(call, rank, ranks_per_node):
    """Return the bytes by link, "nvlink" or "network", and direction, "out" or "in".

    Collectives go round a ring that leaves each node once. The members in a node split the bytes
    that leave it, as NCCL spreads its rings over their network cards.
    """
    size = len(call.ranks)
    near = sum(each // ranks_per_node == rank // ranks_per_node for each in call.ranks)
    if call.kind in ("Send", "Recv"):
        if call.ranks[0] == call.ranks[1]:
            return {}
        link = "nvlink" if near == size else "network"
        return {(link, "out" if call.kind == "Send" else "in"): call.nbytes}

    if call.kind == "AlltoAll":
        row = call.nbytes / size
        nvlink, network = row * (near - 1), row * (size - near)
    else:
        passed_on = call.nbytes
        if call.kind not in ("Broadcast", "Reduce"):
            passed_on *= (size - 1) / size * (2 if call.kind == "AllReduce" else 1)
        network = passed_on / near if near < size else 0
        nvlink = passed_on - network if near > 1 else 0
    by_link = {"nvlink": nvlink, "network": network}
    return {(link, way): each for link, each in by_link.items() if each for way in ("out", "in")}
