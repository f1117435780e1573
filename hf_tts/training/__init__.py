"""The training half of both papers, on transformers' Trainer and TRL."""

from hf_tts.training.callback import add_reasoning_eval
from hf_tts.training.curation import Curation, Endpoint, LocalModel, ModelJudge, ModelLabeller, Reply, curate
from hf_tts.training.rl import rl_dataset, rl_trainer
from hf_tts.training.rollouts import SageRollouts, correctness_reward, log_by_source
from hf_tts.training.sft import sft_dataset, sft_trainer
from hf_tts.training.traces import load_traces

__all__ = [
    "Curation",
    "Endpoint",
    "LocalModel",
    "ModelJudge",
    "ModelLabeller",
    "Reply",
    "SageRollouts",
    "add_reasoning_eval",
    "correctness_reward",
    "curate",
    "load_traces",
    "log_by_source",
    "rl_dataset",
    "rl_trainer",
    "sft_dataset",
    "sft_trainer",
]
