"""s1K's curation: from a pool of questions to a small, hard and diverse set of traces."""

from hf_tts.training.curation.endpoint import Endpoint
from hf_tts.training.curation.judging import ModelJudge, ModelLabeller
from hf_tts.training.curation.pipeline import curate
from hf_tts.training.curation.responders import LocalModel, Reply
from hf_tts.training.curation.results import Curation

__all__ = ["Curation", "Endpoint", "LocalModel", "ModelJudge", "ModelLabeller", "Reply", "curate"]
