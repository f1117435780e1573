"""Reasoning traces, read from the layouts in which they are published."""

from hf_tts.training.traces.loading import get_trace_issue, load_traces
from hf_tts.training.traces.splitting import split_reply

__all__ = ["get_trace_issue", "load_traces", "split_reply"]
