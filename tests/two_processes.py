"""Checks that need two processes, in one launch. `test_trainer.py` starts it."""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from hf_tts import BudgetForcing, Report, Sage, evaluate
from hf_tts.training import SageRollouts, add_reasoning_eval
from hf_tts.training.model_access import gather_fsdp_parameters
from tests import test_rl, test_trainer, tiny

TOKENIZER = test_trainer.TOKENIZER
TASK = [{"question": "q" * n, "answer": "1"} for n in (1, 2, 3)]  # so the processes have unequal work
METHOD = BudgetForcing(max_thinking_tokens=6, temperature=1.0)


def gather_values(value):
    values = [None] * 2
    dist.all_gather_object(values, value)
    return values


def get_thoughts(model, **options):
    return [
        record.thinking for record in evaluate(model, TOKENIZER, TASK, METHOD, max_answer_tokens=2, **options).records
    ]


def check_evaluation_under_ddp(directory):
    trainer = test_trainer.make("plain", directory)
    callback = add_reasoning_eval(trainer, TASK, METHOD, max_answer_tokens=2, out=f"{directory}/eval")
    for _ in range(2):  # the second run supersedes the first one's stored evaluations
        trainer.train()
    first, second = gather_values(test_trainer.logged(trainer, "eval_reasoning_thinking_tokens"))
    assert first == second
    assert len(first) == 3
    assert [record.thinking for record in callback.report.records] == get_thoughts(trainer.model, distributed=False)


def check_machines_that_share_no_directory(directory):
    own_directory = f"{directory}/machine-{dist.get_rank()}"
    expected = get_thoughts(tiny.model("llama", TOKENIZER), out=own_directory)
    dist.barrier()
    assert [record.thinking for record in Report.load(f"{directory}/machine-0").records] == expected
    assert get_thoughts(tiny.model("llama", TOKENIZER), out=own_directory) == expected


def check_evaluation_under_fsdp():
    plain, sharded = tiny.model("llama", TOKENIZER), tiny.model("llama", TOKENIZER)
    for module in (*sharded.model.layers, sharded):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    ids = torch.tensor([[1, 2, 3, 4]])
    for _ in range(2):
        with gather_fsdp_parameters(sharded):
            assert get_thoughts(sharded) == get_thoughts(plain, distributed=False)
        for model in (plain, sharded):
            model(ids, labels=ids).loss.backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
            model.zero_grad()
    torch.testing.assert_close(sharded.lm_head.weight.full_tensor(), plain.lm_head.weight)


def check_groups_that_straddle_processes(directory):
    """Each process has 6 of 12 completions. The second group's three chains lie two on one and one on the other."""
    rollouts = test_rl.Recorded(SageRollouts(Sage(width=3, num_chains=3, max_step_tokens=3), max_answer_tokens=3))
    trainer = test_rl.make(directory, rollouts=rollouts, batch_size=3, per_device_train_batch_size=6, max_steps=4)
    trainer.train()
    assert len(rollouts.outputs) == 2
    for output in rollouts.outputs:
        first, second = gather_values(output)
        assert first["rollout_source"] + second["rollout_source"] == ["sage", "sage", "sage", "sampled"] * 3
        assert first["prompt_ids"][4] == second["prompt_ids"][0]
        assert second["completion_ids"][0] not in first["completion_ids"][4:]
    assert len(test_trainer.logged(trainer, "sage/reward")) == 2


if __name__ == "__main__":
    check_evaluation_under_ddp(sys.argv[1])
    check_machines_that_share_no_directory(sys.argv[1])
    check_evaluation_under_fsdp()
    check_groups_that_straddle_processes(sys.argv[1])
    print("all checks passed", flush=True)
    dist.barrier()
    dist.destroy_process_group()
