"""Limits on an episode, and what to do when one is reached. The runner and the envs enforce them."""

from dataclasses import dataclass, fields

from rlkit.errors import ConfigurationError, check_range
from rlkit.model.turn import StopReason


@dataclass(frozen=True, kw_only=True)
class RolloutLimits:
    """Bounds on one episode. None means no bound."""

    max_turns: int | None = None
    max_trajectory_tokens: int | None = None
    """A prompt and its action together."""
    max_sampled_tokens: int | None = None
    """All actions together."""
    max_tool_calls: int | None = None
    """Enforced by the env, which must have `set_max_tool_calls`."""
    max_turn_tokens: int | None = None
    rollout_timeout_seconds: float | None = None
    """The episode ends with the turns that it has."""
    sampling_turn_timeout_seconds: float | None = None
    """The episode fails with `SamplingTurnTimeoutError`."""

    def __post_init__(self) -> None:
        for field in fields(self):
            check_range(field.name, getattr(self, field.name), whole=field.name.startswith("max_"))


@dataclass(frozen=True, kw_only=True)
class ParseErrorPolicy:
    """What a reply that can't be parsed costs. The first three fields are for envs that retry tool calls."""

    max_consecutive: int = 0
    retry_message_template: str = "The previous message had a formatting issue.\nError: {details}"
    penalty_per_error: float = 0.0
    terminal_reward: float = 0.0
    mask_error_turns: bool = False

    def __post_init__(self) -> None:
        check_range("max_consecutive", self.max_consecutive, zero=True)
        check_range("penalty_per_error", self.penalty_per_error, whole=False, zero=True)
        if "{details}" not in self.retry_message_template:
            raise ConfigurationError("retry_message_template must contain {details}")


@dataclass(frozen=True, kw_only=True)
class TerminationRewardPolicy:
    """How a group is graded when limits stopped some of its members."""

    zero_reward_on_limit: bool = False
    """A member stopped for one of `limit_stop_reasons` totals at most 0."""
    limit_stop_reasons: tuple[str, ...] = (
        StopReason.MAX_TOKENS,
        StopReason.MAX_SAMPLED_TOKENS,
        StopReason.MAX_TURNS,
        StopReason.MAX_TOOL_CALLS,
        StopReason.ROLLOUT_TIMEOUT,
    )
    skip_grading_on_timeout: bool = False
    """Don't call the grader if every member timed out and would be zeroed."""
    grader_timeout_seconds: float | None = None
    pass_all_messages_to_grader: bool = False
    """Read only by tinker-cookbook's tool env."""

    def __post_init__(self) -> None:
        check_range("grader_timeout_seconds", self.grader_timeout_seconds, whole=False)
