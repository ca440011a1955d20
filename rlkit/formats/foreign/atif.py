"""Harbor's ATIF: a document per trajectory. The task and the reward come from its trial's result file."""

from pathlib import Path
from typing import Any

from rlkit.formats.documents import documents_in
from rlkit.formats.entries import Place, Problem, Sketch, Unreadable
from rlkit.formats.foreign.calls import Fields, read_calls
from rlkit.formats.foreign.rows import Format, Member, Row, no_reward, to_array
from rlkit.model.faults import Location, brief, fault_at
from rlkit.model.group import RolloutError
from rlkit.model.values import to_metrics, to_reward

_CALL = Fields(("metrics",), "prompt_token_ids", "completion_token_ids", "logprobs")
_REWARDS = ("verifier_result", "rewards")


def _recognises(document: dict[str, Any]) -> bool:
    return str(document.get("schema_version")).startswith("ATIF-")


def _read(row: Row) -> list[Member]:
    member = Member(place=row.place)
    if _recognises(row.value) and not row.value["schema_version"].startswith("ATIF-v1."):
        raise fault_at(("schema_version",), "version", "this release reads ATIF-v1.x; upgrade rlkit")
    result = row.companion = _result(row)
    if result:
        task, agent = str(result.get("task_name")), repr(result.get("agent_info"))
        member.key, member.episode = (Path(result.place.file).absolute().parents[1:2], task, agent), result.place.file
        member.group = {"metadata": {"task_name": task}}
        if result.get("exception_info") and not result.get(*_REWARDS) and row.options.reward is None:
            kind, message = (str(result.get("exception_info", f"exception_{name}")) for name in ("type", "message"))
            member.errors, member.left_out = [RolloutError(kind, message)], row.rest()
            return [member]
    if not row.failed:
        _read_reward(row, result, member)
    with row.collecting():
        _read_steps(row, member, {"trial_name": str(result.get("trial_name"))} if result else {})
    return [member]


def _read_steps(row: Row, member: Member, logs: dict[str, Any]) -> None:
    def is_call(step: Location) -> bool:
        sampled = _CALL.are_in(row, step) or row.get(*step, "metrics", "completion_tokens")
        return bool(sampled) and row.get(*step, "is_copied_context") is not True

    if not any(_CALL.are_in(row, ("steps", i)) for i in range(len(row.take(to_array, "steps")))):
        member.outline(Sketch(), row.rest() | logs)
        return
    turns, after = read_calls(row, member, ("steps",), _CALL, is_call)
    if turns:
        logs = row.rest(but=["steps"]) | logs | ({"later_steps": after} if after else {})
        member.finish(turns, logs, done=not row.get("continued_trajectory_ref"))
    elif not row.failed:  # Every step with tokens is a copy of an earlier trajectory's.
        member.left_out = row.rest()


def _read_reward(row: Row, result: Row | None, member: Member) -> None:
    given, rewards = row.options.reward, result.get(*_REWARDS) if result else None
    if result and isinstance(rewards, dict) and rewards and (not isinstance(given, str) or given in rewards):
        with row.collecting(result):
            name = given if isinstance(given, str) else next(iter(rewards)) if len(rewards) == 1 else "reward"
            if name not in rewards:
                raise no_reward(_REWARDS, f"the trial has several, {brief(list(rewards))}")
            member.reward = result.take(to_reward, *_REWARDS, name)
            member.metrics = result.take(to_metrics, *_REWARDS)
        return
    with row.collecting():
        if given is None:
            raise no_reward(
                (), "its trial has none" if result else "ATIF has none, and no result.json of its trial is near"
            )
        member.reward = row.take(to_reward, *row.path(given)) if isinstance(given, str) else to_reward(given)


def _result(row: Row) -> Row | None:
    """The result file beside the trajectory, above `agent/`, or above `steps/<name>/agent/`."""
    if not row.on_disk:
        return None
    folder = Path(row.place.file).absolute().parent
    trials = [folder, *folder.parents[:1]] if folder.name == "agent" else [folder]
    if folder.name == "agent" and folder.parent.parent.name == "steps":
        trials.append(folder.parents[2])
    for path in (trial / name for trial in trials for name in ("result.json", "results.json")):
        if path.is_file():
            with path.open("rb") as stream:
                document = next(documents_in(stream, row.options), None)
            if isinstance(document, Unreadable):
                row.problems.append(Problem(document.code, (), document.message, place=Place(str(path), document.line)))
                return None
            if (
                document
                and isinstance(document.value, dict)
                and {"task_name", "verifier_result"} & document.value.keys()
            ):
                return Row(document.value, Place(str(path), document.line), row.options, on_disk=True)
    return None


FORMAT = Format(
    "atif", _recognises, _read, "run Harbor's agent with collect_rollout_details=true to record them", across_files=True
)
