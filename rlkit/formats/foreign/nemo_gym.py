"""NeMo Gym: a row per rollout, in any order, whose response lists the model's calls."""

from typing import Any

from rlkit.formats.entries import Sketch
from rlkit.formats.foreign.calls import Fields, read_calls
from rlkit.formats.foreign.rows import Format, Member, Row
from rlkit.model.group import RolloutError
from rlkit.model.values import to_count

_CALL = Fields((), "prompt_token_ids", "generation_token_ids", "generation_log_probs")


def _recognises(document: dict[str, Any]) -> bool:
    marks = ("responses_create_params", "_ng_task_index", "reward")
    return (
        isinstance(response := document.get("response"), dict)
        and "output" in response
        and any(map(document.__contains__, marks))
    )


def _read(row: Row) -> list[Member]:
    member = Member(place=row.place)
    with row.collecting():
        if (task := row.optional(to_count, "_ng_task_index")) is not None:
            member.key, member.group = task, {"metadata": {"_ng_task_index": task}}
        member.index = row.optional(to_count, "_ng_rollout_index")
    if row.get("mask_sample") is True:  # The infrastructure failed, so the reward measures nothing.
        member.errors = [
            RolloutError(str(row.get("failure_kind") or "mask_sample"), str(row.get("failure_reason") or ""))
        ]
        with row.collecting():
            member.left_out = row.rest()
        return [member]
    with row.collecting():
        member.reward = row.reward("reward")
    with row.collecting():
        turns, after = read_calls(row, member, ("response", "output"), _CALL, lambda item: _CALL.are_in(row, item))
        logs = row.rest(but=["response"]) | {"response": row.rest("response", but=["output"])}
        if turns:
            if row.get("response", "incomplete_details", "reason") == "max_output_tokens":
                turns[-1].ac.stop_reason = "length"
            member.finish(turns, logs | ({"later_output": after} if after else {}))
        elif len(after) == len(row.get("response", "output")):
            member.outline(Sketch(), logs | {"output": after})
    return [member]


FORMAT = Format(
    "nemo-gym", _recognises, _read, "set return_token_id_information: true on NeMo Gym's model server to record them"
)
