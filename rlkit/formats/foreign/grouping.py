"""From rows to groups, by the format's key or the caller's. It knows no particular format.

A group with a bad row fails whole, because dropping one member would change the others' advantages.
"""

from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from rlkit.formats.entries import Document, Entry, Junk, Options, Outline, Place, Problem, Unreadable, failure
from rlkit.formats.foreign.rows import Format, Member, Row, TooManyProblems, to_object
from rlkit.formats.sources import natural_order
from rlkit.model.faults import Location, applying, brief, fault_at
from rlkit.model.group import TrajectoryGroup
from rlkit.model.prefixes import check_positions


@dataclass
class _Pending:
    members: list[Member] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    rows: list[Place] = field(default_factory=list)


class Grouper:
    """Holds members until their group is whole: unless rows are counted or are groups, that is at `finish`."""

    def __init__(self, format: Format, options: Options) -> None:
        self.format, self.options, self.rules = format, options, options.rules._replace(pedantic=False)
        self.pending: dict[Hashable, _Pending] = {}

    def add(self, item: Document | Unreadable, file: str, on_disk: bool) -> Iterator[Entry]:
        size = self.options.group_size
        if isinstance(item, Document):
            row = Row(item.value, Place(file, item.line, item.element), self.options, on_disk)
            members = self._members(row)
        elif size and not isinstance(item, Junk):  # A torn row keeps its seat, or every later group would shift.
            row = Row(None, Place(file, item.line), self.options, on_disk)
            row.problems, members = [Problem(item.code, (), item.message, place=row.place)], [Member(place=row.place)]
        else:
            yield failure(file, item)
            return
        key = None if size else members[0].key
        alone = self.format.row_is_group and not self.options.group_by
        if not size and (alone or (key is None and row.failed)):
            yield self._entry(_Pending(members, row.problems, [row.place]))
            return
        group = self.pending.setdefault(key, _Pending())
        group.members += members
        group.problems += row.problems
        group.rows.append(row.place)
        if size and self._seats(group) >= size:
            yield self._counted(self.pending.pop(key), size)

    def finish(self) -> Iterator[Entry]:
        for key in list(self.pending):
            group = self.pending.pop(key)
            if self.options.group_size:
                yield self._counted(group, self.options.group_size)
                continue
            if key is None and len(group.rows) > 1:
                message = f"{len(group.rows)} rollouts don't say which group they are in"
                group.problems.append(Problem("schema", (), f"{message}; give --group-by FIELD or --group-size N"))
            yield self._entry(group)

    def _members(self, row: Row) -> list[Member]:
        members: list[Member] = []
        with applying(self.rules), suppress(TooManyProblems), row.collecting():
            row.take(to_object)
            members += self.format.read(row)
            if (name := self.options.group_by) is not None:
                values = [each.get(*each.path(name)) for each in (row, row.companion) if each]
                if (value := next((value for value in values if value is not None), None)) is None:
                    raise fault_at(row.path(name), "schema", f"there is no field {brief(name)} to group by")
                for member in members:
                    member.key = repr(value.tolist() if hasattr(value, "tolist") else value)
        if self.options.group_by or self.options.group_size:
            for member in members:  # The format's own ids and seats belong to its own groups.
                member.index, member.group = None, member.group | {"group_id": None}
        return members or [Member(place=row.place)]

    def _seats(self, group: _Pending) -> int:
        return len(group.members if self.format.row_is_group else group.rows)

    def _counted(self, group: _Pending, size: int) -> Entry:
        if (seats := self._seats(group)) != size:
            message = f"this group has {seats} rollouts, but --group-size is {size}; was the file cut short?"
            group.problems.append(Problem("group-length", (), message))
        return self._entry(group)

    def _entry(self, group: _Pending) -> Entry:
        file, line, element, _ = first = group.rows[0]
        problems = group.problems + list(_repeats(group.members))
        members = _joined([member for member in group.members if member.left_out is None])
        if all(member.index is not None for member in members):
            members.sort(key=lambda member: member.index or 0)
        entry = Entry(file, line, None, problems, element, group.rows, lambda where: _locate(members, first, where))
        sketches = [member.sketch for member in members if member.sketch is not None]
        if sketches and not any(member.trajectory and member.sketch is None for member in members):
            entry.outline = Outline(self.format.advice, sketches)
        elif sketches:
            place = next(member.place for member in members if member.sketch is not None)
            message = "this rollout has no token ids, but others of its group have; did it fail before its first call?"
            problems.append(Problem("schema", (), message, place=place))
        if not entry.failed:
            try:
                with applying(self.rules):
                    entry.record = _group(members, group.members)
            except ValidationError as error:
                problems += [Problem(detail["type"], detail["loc"], detail["msg"]) for detail in error.errors()]
        return entry


def _group(members: list[Member], everyone: list[Member]) -> TrajectoryGroup:
    def said(name: str) -> list[Any]:
        values = {id(value): value for member in everyone if (value := member.group.get(name)) not in (None, {})}
        return list({repr(value): value for value in values.values()}.values())

    notes = said("metadata")
    metadata = dict(notes[0]) if len(notes) == 1 else {"rows": notes} if notes else {}
    if left_out := [member.left_out for member in everyone if member.left_out is not None]:
        metadata["left_out"] = left_out
    group = TrajectoryGroup(
        [member.trajectory for member in members if member.trajectory],
        [member.reward for member in members],
        [member.metrics for member in members],
        [error for member in everyone for error in member.errors],
        group_id=next(iter(said("group_id")), None),
        tags=list(dict.fromkeys(tag for tags in said("tags") for tag in tags)),
        policy_version=min(said("policy_version"), default=None),
        metadata=metadata,
    )
    check_positions(group.trajectories_G)
    return group


def _joined(members: list[Member]) -> list[Member]:
    """One member for each episode, with the turns of its parts in the order of their files' names."""
    episodes: dict[Hashable, list[Member]] = {}
    for member in members:
        episodes.setdefault(member.episode or id(member), []).append(member)
    return [_join(parts) if len(parts) > 1 else parts[0] for parts in episodes.values()]


def _join(parts: list[Member]) -> Member:
    if any(part.sketch is not None for part in parts):  # One part without tokens leaves the episode without them.
        return next(part for part in parts if part.sketch is not None)
    parts.sort(key=lambda part: natural_order(part.place.file.removesuffix(".json")))
    turns = [turn for part in parts if part.trajectory for turn in part.trajectory.transitions]
    first = parts[0]
    first.turns = [place for part in parts for place in part.turns]
    if turns:
        first.finish([turn.replace(episode_done=False) for turn in turns], {})
    return first


def _repeats(members: list[Member]) -> Iterator[Problem]:
    seen: dict[int, Place] = {}
    for member in members:
        if member.index is not None and (first := seen.setdefault(member.index, member.place)) is not member.place:
            message = (
                f"member {member.index} of this group was already on line {first.line}; did a resumed run repeat it?"
            )
            yield Problem("duplicate-group", (), message, "warning", member.place)
            return


def _locate(members: list[Member], group: Place, location: Location) -> Place:
    match location:
        case ("trajectories_G", int(g), "transitions", int(t), *rest) if t < len(members[g].turns):
            return members[g].turns[t][rest[:1] != ["ob"]]
        case (_, int(g), *_) if g < len(members):
            return members[g].place
    return group
