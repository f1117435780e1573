"""One short coroutine for each method. A method that is exported here is also a choice of `--method`."""

from hf_tts.methods.base import Method
from hf_tts.methods.budget_forcing import BudgetForcing
from hf_tts.methods.conditional import ClassConditional, StepConditional, TokenConditional
from hf_tts.methods.early_exit import EarlyExit
from hf_tts.methods.rebase import Rebase
from hf_tts.methods.rejection import RejectionSampling
from hf_tts.methods.rewards import RewardModel
from hf_tts.methods.sage import Sage
from hf_tts.methods.sampling import Sampling
from hf_tts.methods.tsearch import TSearch
from hf_tts.methods.vote import MajorityVote

__all__ = [
    "BudgetForcing",
    "ClassConditional",
    "EarlyExit",
    "MajorityVote",
    "Method",
    "Rebase",
    "RejectionSampling",
    "RewardModel",
    "Sage",
    "Sampling",
    "StepConditional",
    "TSearch",
    "TokenConditional",
]
