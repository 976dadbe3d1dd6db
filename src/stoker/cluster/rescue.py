"""Undoes what lost agents had made, through new agents on their nodes."""

from collections import defaultdict
from contextlib import closing
from dataclasses import replace

from stoker.cluster import cleanup
from stoker.cluster.cleanup import Call
from stoker.cluster.link import Holding, Link
from stoker.errors import StokerError

START_S = 15  # the node may be down, and the job must end soon all the same
ANSWER_S = 30


def _undo(link: Link, holdings: list[Holding]) -> None:
    nodes = sorted({holding.node for holding in holdings})
    allocation = replace(link.allocation, hosts=[link.allocation.hosts[node] for node in nodes])
    alike: dict[str, list[Holding]] = defaultdict(list)
    for holding in holdings:
        alike[holding.thing.model_dump_json()].append(holding)
    with closing(Link(allocation, link.timeouts, some_nodes=True)) as new:
        new.await_start(START_S)
        for group in reversed(alike.values()):
            call = Call.of(cleanup.try_to_undo, group[0].thing)
            request = {"id": next(new.numbers), "call": call, "hold": False}
            replies = new.ask(request, [nodes.index(holding.node) for holding in group], ANSWER_S, "clean-up")
            for holding in group:
                reply = replies.get(nodes.index(holding.node), {"error": "its new agent was lost too"})
                link.settle(holding, reply.get("error") or reply["result"])


def undo_for_lost_agents(link: Link, since: int) -> list[tuple[int, str]]:
    """Undoes what they made after the request numbered `since`. Returns a node and a message for each failure."""
    due = [
        held for held in link.holdings if held.node in link.lost and held.number > since and not held.reason
    ]
    try:
        if due and not link.rescue_failure:  # each further try would take as long again
            _undo(link, due)
    except StokerError as error:
        link.rescue_failure = f"its node could not be reached ({' '.join(str(error).split())})"
    for held in due:
        if held in link.holdings and not held.reason:
            link.settle(held, link.rescue_failure)
    return [(held.node, held.thing.left(held.reason)) for held in due if held.reason]
