"""What the two training recipes have in common."""

import os
from dataclasses import fields
from itertools import chain
from typing import Any

import torch

from hf_tts.checks import check_count, import_optional

_HALF_PRECISION_DTYPES = (torch.bfloat16, torch.float16)


def create_config(config_class: type, batch_size: int, settings: dict[str, Any]) -> Any:
    """A TRL config whose gradient accumulation gives `batch_size` sequences an update, unless `settings` sets it."""
    if unknown := settings.keys() - {field.name for field in fields(config_class)}:
        raise ValueError(f"`{min(unknown)}` is not an option of {config_class.__name__}")
    use_gpu = torch.cuda.is_available() and not settings.get("use_cpu")
    defaults = {"per_device_train_batch_size": 1, "use_cpu": not use_gpu, "bf16": use_gpu and not settings.get("fp16")}
    settings = defaults | settings
    if "gradient_accumulation_steps" not in settings:
        global_micro_batch_size = settings["per_device_train_batch_size"] * int(os.environ.get("WORLD_SIZE", 1))
        if batch_size % global_micro_batch_size:
            raise ValueError(
                f"`batch_size` gives {batch_size} sequences an update, which is not a multiple of "
                f"`per_device_train_batch_size` times the number of processes ({global_micro_batch_size})"
            )
        settings["gradient_accumulation_steps"] = batch_size // global_micro_batch_size
    if "reasoning" not in str(settings.get("metric_for_best_model")) or "eval_strategy" in settings:
        return config_class(**settings)
    # The config would reject `load_best_model_at_end` without the schedule that `add_reasoning_eval` adds later.
    config = config_class(**settings | {"load_best_model_at_end": False})
    config.load_best_model_at_end = settings.get("load_best_model_at_end", False)
    return config


def create_trainer(trainer_class: type, model: Any, lora_rank: int | None, **options: Any) -> Any:
    """A TRL trainer whose trainable weights are float32. `lora_rank` adds LoRA to every linear layer."""
    check_count("lora_rank", lora_rank, minimum=1, optional=True)
    if lora_rank is not None:
        options["peft_config"] = import_optional("peft", "train").LoraConfig(
            r=lora_rank, lora_alpha=2 * lora_rank, target_modules="all-linear", task_type="CAUSAL_LM"
        )
    elif getattr(model, "is_quantized", False) and not hasattr(model, "peft_config"):
        raise ValueError("a quantized model can be trained only through an adapter, so set `lora_rank`")
    else:
        _upcast_trainable_weights(model)  # GRPO gives its reference model the same dtype
    trainer = trainer_class(model, **options)
    _upcast_trainable_weights(trainer.model)  # TRL casts a quantized model's adapter to bfloat16
    return trainer


def _upcast_trainable_weights(model: torch.nn.Module) -> None:
    """In half precision, an update of less than about 1/256 of a weight rounds to zero.

    LoRA layers cast their inputs, so an adapter can be float32 on a half-precision base. Any other trainable weight
    needs the whole model in its dtype.
    """
    trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    names = [name for name, weight in trainable.items() if weight.dtype in _HALF_PRECISION_DTYPES]
    is_adapter_only = all("lora_" in name for name in names)
    for tensor in trainable.values() if is_adapter_only else chain(model.parameters(), model.buffers()):
        if tensor.dtype in _HALF_PRECISION_DTYPES and not hasattr(tensor, "quant_state"):
            tensor.data, tensor.grad = tensor.data.float(), None
