"""The same jobs done with transformers alone, each as well as it can be done that way.

The search peers sample and score every token as a search must, but end their steps and keep their beams where ours
did. So all contenders do the same search, whatever their random numbers.
"""

from typing import Any, NamedTuple

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel

from benchmarks.workload import UNIFORM
from hf_tts import Result

Inputs = dict[str, torch.Tensor]


class Candidate(NamedTuple):
    parent: int  # its index in the round before
    length: int


def get_rounds(result: Result) -> list[list[Candidate]]:
    assert result.tree
    rounds: list[list[Candidate]] = []
    indices: dict[int | None, int] = {None: 0}
    for index, node in enumerate(result.tree.nodes):
        rounds += [[]] * (node.depth == len(rounds))
        indices[index] = len(rounds[-1])
        rounds[-1].append(Candidate(indices[node.parent], node.num_tokens))
    return rounds


def generate_plain(model: PreTrainedModel, inputs: Inputs, tokens: int, **options: Any) -> int:
    """`model.generate`, for exactly `tokens` tokens a row."""
    output = model.generate(**inputs, max_new_tokens=tokens, eos_token_id=[], use_cache=True, **UNIFORM | options)
    return output[:, inputs["input_ids"].shape[1] :].numel()


def stop_and_resume(model: PreTrainedModel, inputs: Inputs, tokens: int, waits: int, wait: int) -> int:
    """s1's loop: generate, append "Wait", and call `generate` again, here with its cache kept."""
    ids, kept = inputs["input_ids"], {}
    for _ in range(waits + 1):
        options = {"max_new_tokens": tokens // (waits + 1), "eos_token_id": [], "return_dict_in_generate": True}
        output = model.generate(ids, attention_mask=torch.ones_like(ids), use_cache=True, **kept, **options, **UNIFORM)
        ids, kept = torch.nn.functional.pad(output.sequences, (0, 1), value=wait), _get_cache_keyword(output)
    return ids.shape[1] - inputs["input_ids"].shape[1]


@torch.no_grad()
def run_padded_sage(model: PreTrainedModel, inputs: Inputs, searches: list[list[list[Candidate]]]) -> None:
    """A row of a `DynamicCache` for each candidate. A finished row is padded until the longest step ends."""
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    output = model(ids, attention_mask=mask, position_ids=positions, use_cache=True, logits_to_keep=1)
    logits, cache, sums = output.logits[:, -1], _get_cache_keyword(output), torch.zeros(len(ids), device=ids.device)
    firsts = list(range(len(searches)))
    for depth in range(max(map(len, searches))):
        parents, lengths = [], []
        for number, search in enumerate(searches):
            candidates, first, firsts[number] = (
                search[depth] if depth < len(search) else [],
                firsts[number],
                len(parents),
            )
            parents += [first + candidate.parent for candidate in candidates]
            lengths += [candidate.length for candidate in candidates]
        rows, remaining = ids.new_tensor(parents), ids.new_tensor(lengths)
        next(iter(cache.values())).reorder_cache(rows)
        logits, mask, sums = logits[rows], mask[rows], sums[rows]
        while (live := remaining > 0).any():
            token = torch.multinomial((logits.float() / UNIFORM["temperature"]).softmax(-1), 1)
            sums += logits.float().log_softmax(-1).gather(1, token)[:, 0] * live
            positions, mask = mask.sum(1, keepdim=True), torch.cat([mask, live[:, None].long()], dim=1)
            output = model(token, attention_mask=mask, position_ids=positions, use_cache=True, **cache)
            logits, remaining = torch.where(live[:, None], output.logits[:, -1], logits), remaining - 1


class Batcher:
    """`generate_batch`'s manager, kept between calls, with CUDA graphs and prefix sharing."""

    def __init__(self, model: PreTrainedModel) -> None:
        on_gpu = model.device.type == "cuda"
        memory = {"max_memory_percent": 0.4} if on_gpu else {"num_blocks": 128, "max_batch_tokens": 1024}
        self._model = model
        self._options = {
            "generation_config": GenerationConfig(eos_token_id=-1, pad_token_id=1, **UNIFORM),
            "continuous_batching_config": ContinuousBatchingConfig(
                allow_block_sharing=True, use_cuda_graph=on_gpu, return_logprobs=True, **memory
            ),
            "persistent_manager": True,
        }

    def generate_plain(self, prompts: list[list[int]], tokens: int) -> int:
        with self._model.continuous_batching_context_manager(**self._options) as manager:
            return sum(map(len, _complete(manager, [(prompt, tokens) for prompt in prompts])))

    def run_sage(self, prompts: list[list[int]], searches: list[list[list[Candidate]]]) -> None:
        """A batch of requests for each round."""
        texts = [[prompt] for prompt in prompts]
        with self._model.continuous_batching_context_manager(**self._options) as manager:
            for depth in range(max(map(len, searches))):
                steps = [
                    [(own[c.parent], c.length) for c in search[depth]] if depth < len(search) else []
                    for own, search in zip(texts, searches)
                ]
                replies = iter(_complete(manager, [request for requests in steps for request in requests]))
                texts = [[text + next(replies) for text, _ in requests] for requests in steps]


def _complete(manager: Any, requests: list[tuple[list[int], int]]) -> list[list[int]]:
    names = [manager.add_request(ids, max_new_tokens=tokens) for ids, tokens in requests]
    replies = {}
    while len(replies) < len(names):
        result = manager.get_result(timeout=120)
        if result is None or result.error:
            raise RuntimeError(f"generate_batch gave no result: {result and result.error}")
        replies[result.request_id] = result.generated_tokens
    return [replies[name] for name in names]


def _get_cache_keyword(output: Any) -> dict[str, Any]:
    """The cache as a keyword, under the name that this version of transformers gives it."""
    name = "cache" if "cache" in output else "past_key_values"
    return {name: output[name]}
