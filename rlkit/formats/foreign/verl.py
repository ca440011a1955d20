"""verl's `{step}.jsonl`: a row of text per rollout, in any order."""

import re
from typing import Any

from rlkit.formats.entries import Sketch
from rlkit.formats.foreign.rows import Format, Member, Row, numbers_in
from rlkit.model.values import to_count, to_text

_MEMBER_SUFFIX = re.compile(r"_\d+_\d+$")  # A uid is "{prompt}_{session}_{index}".


def _recognises(document: dict[str, Any]) -> bool:
    return all(name in document for name in ("input", "output", "score"))


def _read(row: Row) -> list[Member]:
    uid = row.get("uid")
    problem = _MEMBER_SUFFIX.sub("", uid) if isinstance(uid, str) else row.get("input")
    member = Member(place=row.place, key=repr((row.get("step"), problem)), sketch=Sketch())
    with row.collecting():
        member.reward = row.reward("score")
        member.group = {"policy_version": row.optional(to_count, "step")}
        member.metrics = numbers_in(row.rest(but=["score", "step", "gts"]))
        sketch = Sketch(row.take(to_text, "input"), row.take(to_text, "output"))
        member.outline(sketch, row.rest(but=["score", "step", *member.metrics]))
    return [member]


FORMAT = Format(
    "verl", _recognises, _read, "verl dumps only text: pass each AgentLoopOutput to rlkit.trajectory_from_flat instead"
)
