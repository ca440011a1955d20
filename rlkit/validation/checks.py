"""Warnings: what loads, but is probably not what its author meant. Each check is a function of one record."""

from collections.abc import Iterator

from rlkit.advantages import is_tie
from rlkit.formats.entries import Problem, warning
from rlkit.model.group import TrajectoryGroup, totals_of
from rlkit.model.observation import items_of
from rlkit.model.sequences import shared_items, split_at_breaks
from rlkit.model.trajectory import Trajectory


def check_record(record: object) -> Iterator[Problem]:
    if isinstance(record, Trajectory):
        yield from _prefix_breaks(record)
    elif isinstance(record, TrajectoryGroup):
        yield from _no_gradient(totals_of(record))
        for g, trajectory in enumerate(record.trajectories_G):
            for problem in check_record(trajectory):
                yield problem._replace(location=("trajectories_G", g, *problem.location))


def _no_gradient(totals: list[float]) -> Iterator[Problem]:
    if len(totals) == 1:
        yield warning("single-member", (), "one member has nothing to be compared with, so its advantage is 0")
    elif is_tie(totals):
        message = f"all {len(totals)} members total {totals[0]:g}, so the group gives no gradient"
        yield warning("constant-rewards", (), f"{message}; is the task too easy or too hard?")


def _prefix_breaks(trajectory: Trajectory) -> Iterator[Problem]:
    turns = trajectory.transitions
    for run in split_at_breaks(trajectory)[1:]:
        t = run.start
        position = items_of(turns[t].ob).head(shared_items(turns[t - 1], turns[t])).known_positions()
        yield warning(
            "prefix-break",
            ("transitions", t, "ob"),
            f"this prompt differs from the turn before at position {position}, so it starts a new datum and "
            f"{position} extra tokens are trained; was the history tokenised again or edited?",
        )
