"""Validated rollout data for training language models with reinforcement learning.

The public API is the names in `__all__`, and those in the `__all__` of `cookbook`, `exchange` and `testing`.
Every other module is private. Names load on first use, so reading a file never imports the tinker SDK.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# fmt: off
__all__ = [
    # Records
    "EncodedTextChunk", "ImageChunk", "ImageAssetPointerChunk", "ImageDimensions", "DmelChunk", "ModelInput",
    "TokensWithLogprobs", "ActionExtra", "StopCondition", "StopReason", "InitialObservationOverflow", "StepResult",
    "Transition", "Trajectory", "RolloutError", "TrajectoryGroup", "RolloutSummary", "trajectory_from_flat",
    # Advantages and training data
    "compute_advantages", "remove_constant_reward_groups", "trajectory_to_data", "assemble_training_data",
    "to_padded_arrays", "PaddedArrays", "compute_trajectory_metrics",
    # Files and validation
    "read_groups", "decode", "write_groups", "encode", "json_schema", "validate", "Report",
    # Envs
    "Env", "EnvGroupBuilder", "RLDataset", "RLDatasetBuilder", "ListDataset", "ProblemEnv", "ProblemGroupBuilder",
    "MessageEnv", "MessageStepResult", "EnvFromMessageEnv", "Message", "Renderer", "ParseTermination",
    "ChatTemplateRenderer",
    # Rollouts
    "run_rollout", "do_single_rollout", "do_group_rollout", "do_batch_rollout", "BatchResult", "TokenCompleter",
    "TinkerTokenCompleter", "RolloutStrategy", "RolloutResult", "FailFast", "RetryOnFailure", "MinViableGroup",
    "RolloutLimits", "ParseErrorPolicy", "TerminationRewardPolicy",
    # Findings and exceptions
    "Finding", "DataValidationError", "ConfigurationError", "MissingExtraError", "AllTrajectoriesFailedError",
    "SamplingTurnTimeoutError",
]
# fmt: on

_PUBLIC_MODULES = ("cookbook", "exchange", "testing")
_HOMES = {
    "model.chunks": "EncodedTextChunk ImageChunk ImageAssetPointerChunk ImageDimensions DmelChunk",
    "model.observation": "ModelInput",
    "model.turn": "TokensWithLogprobs ActionExtra StopCondition StopReason InitialObservationOverflow "
    "StepResult Transition",
    "model.trajectory": "Trajectory",
    "model.group": "RolloutError TrajectoryGroup",
    "model.summary": "RolloutSummary",
    "model.flat": "trajectory_from_flat",
    "padded": "to_padded_arrays PaddedArrays",
    "advantages": "compute_advantages remove_constant_reward_groups",
    "datums": "trajectory_to_data assemble_training_data",
    "metrics": "compute_trajectory_metrics",
    "formats.reading": "read_groups decode",
    "formats.writing": "write_groups encode",
    "formats.schemas": "json_schema",
    "validation.report": "validate Report",
    "env.base": "Env EnvGroupBuilder",
    "env.datasets": "RLDataset RLDatasetBuilder ListDataset",
    "env.problem": "ProblemEnv ProblemGroupBuilder",
    "env.message": "MessageEnv MessageStepResult EnvFromMessageEnv",
    "env.renderer": "Message Renderer ParseTermination",
    "env.chat_template": "ChatTemplateRenderer",
    "rollout.episode": "run_rollout do_single_rollout",
    "rollout.group": "do_group_rollout",
    "rollout.batch": "do_batch_rollout BatchResult",
    "rollout.policy": "TokenCompleter TinkerTokenCompleter",
    "rollout.strategies": "RolloutStrategy RolloutResult FailFast RetryOnFailure MinViableGroup",
    "env.settings": "RolloutLimits ParseErrorPolicy TerminationRewardPolicy",
    "errors": "Finding DataValidationError ConfigurationError MissingExtraError "
    "AllTrajectoriesFailedError SamplingTurnTimeoutError",
}

if TYPE_CHECKING:
    from rlkit import cookbook as cookbook
    from rlkit import exchange as exchange
    from rlkit import testing as testing
    from rlkit.advantages import compute_advantages, remove_constant_reward_groups
    from rlkit.datums import assemble_training_data, trajectory_to_data
    from rlkit.env.base import Env, EnvGroupBuilder
    from rlkit.env.chat_template import ChatTemplateRenderer
    from rlkit.env.datasets import ListDataset, RLDataset, RLDatasetBuilder
    from rlkit.env.message import EnvFromMessageEnv, MessageEnv, MessageStepResult
    from rlkit.env.problem import ProblemEnv, ProblemGroupBuilder
    from rlkit.env.renderer import Message, ParseTermination, Renderer
    from rlkit.env.settings import ParseErrorPolicy, RolloutLimits, TerminationRewardPolicy
    from rlkit.errors import (
        AllTrajectoriesFailedError,
        ConfigurationError,
        DataValidationError,
        Finding,
        MissingExtraError,
        SamplingTurnTimeoutError,
    )
    from rlkit.formats.reading import decode, read_groups
    from rlkit.formats.schemas import json_schema
    from rlkit.formats.writing import encode, write_groups
    from rlkit.metrics import compute_trajectory_metrics
    from rlkit.model.chunks import DmelChunk, EncodedTextChunk, ImageAssetPointerChunk, ImageChunk, ImageDimensions
    from rlkit.model.flat import trajectory_from_flat
    from rlkit.model.group import RolloutError, TrajectoryGroup
    from rlkit.model.observation import ModelInput
    from rlkit.model.summary import RolloutSummary
    from rlkit.model.trajectory import Trajectory
    from rlkit.model.turn import (
        ActionExtra,
        InitialObservationOverflow,
        StepResult,
        StopCondition,
        StopReason,
        TokensWithLogprobs,
        Transition,
    )
    from rlkit.padded import PaddedArrays, to_padded_arrays
    from rlkit.rollout.batch import BatchResult, do_batch_rollout
    from rlkit.rollout.episode import do_single_rollout, run_rollout
    from rlkit.rollout.group import do_group_rollout
    from rlkit.rollout.policy import TinkerTokenCompleter, TokenCompleter
    from rlkit.rollout.strategies import FailFast, MinViableGroup, RetryOnFailure, RolloutResult, RolloutStrategy
    from rlkit.validation.report import Report, validate
else:

    def __getattr__(name: str) -> object:
        if name in _PUBLIC_MODULES:
            return importlib.import_module(f"rlkit.{name}")
        for module, names in _HOMES.items():
            if name in names.split():
                value = globals()[name] = getattr(importlib.import_module(f"rlkit.{module}"), name)
                return value
        raise AttributeError(f"module 'rlkit' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, *_PUBLIC_MODULES, "__version__"]
