"""Resuming a training run: its last complete checkpoint, and the check that it is the same run."""

import json
import re
import warnings
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from hf_tts.evaluation.digest import compute_digest
from hf_tts.evaluation.fingerprint import get_fingerprint
from hf_tts.evaluation.jsonl import write_atomic
from hf_tts.evaluation.model_fingerprint import get_model_fingerprint

SETTINGS_FILE = "training_settings.json"
# Options that set what is logged or saved, or where and how the same updates are computed.
_OPERATIONAL_OPTION = re.compile(
    r"^_|^(log|save|eval|hub|push_to_hub|report_to|trackio|ddp|fsdp|torch|dataloader_(?!drop)|dataset_num_proc)"
    r"|checkpointing|_dir$|^(run_name|project|disable_tqdm|local_rank|use_cpu|use_cache|num_completions_to_print)$"
    r"|^(per_device_\w+|gradient_accumulation_steps|steps_per_generation|pad_to_multiple_of)$"
)
# DeepSpeed keeps the weights and the optimizer in global_step*.
_WEIGHTS_PATTERN = r"\.safetensors|pytorch_model|global_step"
_TRAINING_STATE_PATTERNS = (r"optimizer|global_step", r"scheduler|global_step", r"rng_state")
_LENGTH_OPTIONS = ("max_steps", "num_train_epochs")


def find_last_checkpoint(output_directory: Path, save_only_model: bool) -> Path | None:
    """The checkpoint with the highest step that was written completely."""
    paths = [path for path in output_directory.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    for path in sorted(paths, key=lambda path: int(path.name.removeprefix("checkpoint-")), reverse=True):
        if _is_complete(path, save_only_model):
            return path
        warnings.warn(f"{path} is incomplete, so training does not resume from it", stacklevel=2)
    return None


def get_run_settings(trainer: Any, data: Iterable[Any]) -> dict[str, Any]:
    """All that determines the trainer's updates. Call it before training, while the model has its initial weights.

    Args:
        data: JSON-serializable values that determine the examples. Their token ids do not, because a chat template
            may write today's date into a prompt.
    """
    args = trainer.args
    settings = {
        "lora_rank": next((config.r for config in getattr(trainer.model, "peft_config", {}).values()), None),
        "batch_size": args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
        **{name: value for name, value in args.to_dict().items() if not _OPERATIONAL_OPTION.search(name)},
        "model": compute_digest(get_model_fingerprint(trainer.model)),
        "data": compute_digest([compute_digest(row) for row in data]),
        "chat_template": compute_digest(trainer.processing_class.chat_template),
        "rollouts": get_fingerprint(getattr(trainer, "rollout_func", None)),
    }
    return json.loads(json.dumps(settings, default=str))


def check_run_settings(output_directory: Path, settings: dict[str, Any]) -> None:
    """Raise ValueError if the run in `output_directory` has other settings. Its length may increase."""
    path = output_directory / SETTINGS_FILE
    if not path.exists():
        warnings.warn(f"{path} does not exist, so the run's data and settings cannot be checked", stacklevel=2)
        return
    stored = json.loads(path.read_bytes())
    for name in (name for name in settings if name in stored):  # a library release may add or remove an option
        previous, current = stored[name], settings[name]
        if previous != current and not (name in _LENGTH_OPTIONS and 0 < previous < current):
            values = (
                "" if name in ("model", "data", "chat_template", "rollouts") else f" from {previous!r} to {current!r}"
            )
            raise ValueError(
                f"cannot resume {output_directory}: `{name}` has changed{values}. Restore it, or use another `out`"
            )


def save_run_settings(output_directory: Path, settings: dict[str, Any]) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    write_atomic(output_directory / SETTINGS_FILE, json.dumps(settings, indent=2) + "\n")


def _is_complete(checkpoint: Path, save_only_model: bool) -> bool:
    """The trainer writes its state last. The tensor files are checked too, as a machine's crash can truncate them."""
    try:
        json.loads((checkpoint / "trainer_state.json").read_bytes())
        for path in checkpoint.glob("*.safetensors"):
            with safe_open(path, framework="pt"):
                pass
    except OSError, ValueError, SafetensorError:
        return False
    names = " ".join(path.name for path in checkpoint.iterdir())
    required_patterns = [_WEIGHTS_PATTERN, *(() if save_only_model else _TRAINING_STATE_PATTERNS)]
    has_all_files = all(re.search(pattern, names) for pattern in required_patterns)
    return has_all_files and all(map(zipfile.is_zipfile, [*checkpoint.glob("*.pt"), *checkpoint.glob("*.pth")]))
