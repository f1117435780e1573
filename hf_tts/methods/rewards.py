"""A Hugging Face reward model as REBASE's reward."""

import threading

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_tts.answers import split_steps
from hf_tts.engine.backends.local.model_copy import copy_model

_LOCK = threading.Lock()  # searches score in worker threads, and concurrent forward passes would multiply the memory


class RewardModel:
    """Scores a thought from 0 to 1.

    A sequence classifier reads the question and the thought as a chat. A token classifier, a process reward model,
    reads them with `separator` after each step, and its output at the last step is the score.

    Args:
        model: It has one logit, or two of which the second means correct.
        separator: What a process reward model was trained to find after each step.
    """

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, *, separator: str = "\n") -> None:
        if model.config.num_labels > 2 or model.can_generate():
            raise ValueError(f"`model` must be a classifier with one or two labels, but is a {type(model).__name__}")
        self.model, self.tokenizer, self.separator = model, tokenizer, separator
        self._by_step = type(model).__name__.endswith(("ForTokenClassification", "ForProcessRewardModel"))

    def __call__(self, question: str, thoughts: list[str]) -> list[float]:
        with _LOCK, torch.no_grad():
            is_training = any(module.training for module in self.model.modules())
            model = copy_model(self.model) if is_training else self.model
            return [self._get_score(model, self._encode(question, thought)) for thought in thoughts]

    def __repr__(self) -> str:
        return f"RewardModel({self.model.name_or_path!r}, separator={self.separator!r})"

    def _encode(self, question: str, thought: str) -> list[int]:
        if self._by_step:
            parts = [part for step in split_steps(thought) for part in (step, self.separator)]
            pieces = (self.tokenizer.encode(part, add_special_tokens=False) for part in parts)
            return self.tokenizer.encode(question) + [token for piece in pieces for token in piece]
        if self.tokenizer.chat_template is None:
            return self.tokenizer.encode(question, thought)
        chat = [{"role": "user", "content": question}, {"role": "assistant", "content": thought}]
        return self.tokenizer.apply_chat_template(chat, return_dict=False)

    def _get_score(self, model: PreTrainedModel, ids: list[int]) -> float:
        logits = model(input_ids=torch.tensor([ids], device=self.model.device)).logits.float()
        label_logits = logits[0, -1] if self._by_step else logits[0]
        return float(label_logits.sigmoid() if len(label_logits) == 1 else label_logits.softmax(-1)[1])
