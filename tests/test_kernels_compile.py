"""The kernels compile for each supported GPU generation, within its shared memory. This needs no GPU."""

import json
import os

import pytest

from tests import tiny

PIPELINED_KERNELS = {"linear_kernel", "attention_kernel", "sample_kernel"}
OTHER_KERNELS = {"add_rms_norm", "rope_and_cache", "merge_splits", "silu_mul", "store_kv", "reduce_scores"}
OTHER_KERNELS |= {"copy_rows", "delta_rule", "expand_segments", "grouped_linear"}


@pytest.mark.slow
@pytest.mark.parametrize("capability", [75, 80, 86, 90])
def test_kernels_compile_within_the_shared_memory(capability):
    device_limits = pytest.importorskip("tests.compile_kernels", exc_type=ModuleNotFoundError).DEVICE_LIMITS
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    output = tiny.python("-m", "tests.compile_kernels", capability, env=environment)
    variants = [json.loads(line) for line in output.splitlines()]
    assert {each["name"] for each in variants} == PIPELINED_KERNELS | {f"{name}_kernel" for name in OTHER_KERNELS}
    for variant in variants:
        assert variant["shared_memory"] <= device_limits[capability].shared_memory, variant
        if capability >= 80 and variant["name"] in PIPELINED_KERNELS and variant["constants"].get("num_stages") != 1:
            assert variant["is_pipelined"], variant
