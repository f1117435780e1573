"""From a chat's images, or from the image features that `model.generate` computed, to `ImageInputs`."""

import copy
import hashlib
import os
from collections.abc import Sequence
from typing import Any

import torch
from transformers import ProcessorMixin
from transformers.image_utils import load_image
from transformers.modeling_outputs import BaseModelOutputWithPooling

from hf_tts.engine.backend import ImageInputs
from hf_tts.thinking.messages import ImagePlaceholder

IMAGE_MODEL_TYPES = ("gemma4", "mistral3", "qwen3_5", "qwen3_5_moe")
_IMAGE_KEYS = ("image", "url", "path", "base64", "image_url")
_TOKEN_INPUT_NAMES = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


def get_tokenizer(tokenizer_or_processor: Any) -> Any:
    """A multimodal processor's tokenizer, with the processor's chat template."""
    if not isinstance(tokenizer_or_processor, ProcessorMixin):
        return tokenizer_or_processor
    processor: Any = tokenizer_or_processor
    if processor.chat_template in (None, processor.tokenizer.chat_template):
        return processor.tokenizer
    tokenizer = copy.copy(processor.tokenizer)
    tokenizer.chat_template = processor.chat_template
    return tokenizer


def extract_images(prompt: Any, name: str) -> tuple[Any, list[Any]]:
    """The prompt with a placeholder for each image part, and the loaded images."""
    images: list[Any] = []

    def replace_part(part: Any) -> Any:
        if not isinstance(part, dict) or part.get("type") not in ("image", "image_url"):
            return part
        images.append(_load_image(part, f"image {len(images)} of {name}"))
        return ImagePlaceholder(type="image")

    def replace_parts(message: Any) -> Any:
        if not isinstance(message, dict) or not isinstance(message.get("content"), list | tuple):
            return message
        if message.get("role") == "assistant":
            return message  # an image there is rejected with the other unsupported parts
        return message | {"content": list(map(replace_part, message["content"]))}

    is_chat = isinstance(prompt, Sequence) and not isinstance(prompt, str)
    return list(map(replace_parts, prompt)) if is_chat else prompt, images


def process_images(
    model: Any, processor: Any, text: str, images: list[Any], name: str
) -> tuple[list[int], ImageInputs]:
    """The tokens of `text`, in which each image has one for each of its features, and the model's image inputs."""
    if not isinstance(processor, ProcessorMixin):
        raise ValueError(f"{name} has an image, so `tokenizer` must be the model's processor, from AutoProcessor")
    _check_model(model, name)
    if (count := text.count(processor.image_token)) != len(images):  # type: ignore[attr-defined]
        raise ValueError(f"{name} has {len(images)} images, but its chat template and text give {count} image tokens")
    outputs = processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")
    token_ids = outputs["input_ids"][0].tolist()
    inputs = {key: value for key, value in outputs.items() if key not in _TOKEN_INPUT_NAMES and torch.is_tensor(value)}
    position_ids = None
    if hasattr(model.base_model, "get_rope_index"):
        token_types = (outputs["input_ids"] == model.config.image_token_id).int()
        position_ids, _ = model.base_model.get_rope_index(outputs["input_ids"], token_types, inputs["image_grid_thw"])
    return token_ids, _create_image_inputs(model, token_ids, inputs, list(inputs.values()), position_ids, name)


def split_image_features(
    model: Any, input_ids: torch.Tensor, paddings: list[int], image_output: Any, position_ids: torch.Tensor | None
) -> list[ImageInputs | None]:
    """Each row's part of the features that `model.generate` computed for the whole batch."""
    _check_model(model, "`pixel_values`")
    counts = (input_ids == model.config.image_token_id).sum(1).tolist()
    features = torch.cat(list(image_output.pooler_output))
    if len(features) != sum(counts):
        raise ValueError(
            f"`pixel_values` gives {len(features)} features, but `input_ids` has {sum(counts)} image tokens"
        )
    has_mrope = position_ids is not None and position_ids.ndim == 3
    rows: list[ImageInputs | None] = []
    for row, (padding, own) in enumerate(zip(paddings, features.split(counts))):
        inputs = {"mm_encoder_outputs": {"image": BaseModelOutputWithPooling(pooler_output=(own,))}}  # type: ignore[arg-type]
        positions = position_ids[-3:, row : row + 1, padding:] if has_mrope else None  # type: ignore[index]
        arguments = model, input_ids[row, padding:].tolist(), inputs, [own], positions, f"input_ids[{row}]"
        rows.append(_create_image_inputs(*arguments) if len(own) else None)
    return rows


def _create_image_inputs(
    model: Any,
    token_ids: list[int],
    inputs: dict[str, Any],
    contents: list[torch.Tensor],
    position_ids: torch.Tensor | None,
    name: str,
) -> ImageInputs:
    """`contents` identifies the images. `position_ids` is M-RoPE's `(3, 1, tokens)`, if the model uses that."""
    if model.config.image_token_id not in token_ids or token_ids[-1] == model.config.image_token_id:
        raise ValueError(f"{name} must have the model's `image_token_id`, and text after its last image")
    end, position_offset = len(token_ids) - token_ids[::-1].index(model.config.image_token_id), 0
    if position_ids is not None:
        inputs = inputs | {"position_ids": position_ids[..., :end]}
        position_offset, contents = (
            int(position_ids[0, 0, end]) - end,
            [*contents, _get_grid(position_ids, token_ids, model)],
        )
    digest = hashlib.blake2b(digest_size=16)
    for tensor in contents:
        digest.update(repr(tensor.shape).encode())
        digest.update(tensor.detach().cpu().contiguous().view(torch.uint8).numpy())
    return ImageInputs(inputs, end, position_offset, digest.digest())


def _get_grid(position_ids: torch.Tensor, token_ids: list[int], model: Any) -> torch.Tensor:
    """Each image token's row and column, which distinguish equal features in different shapes."""
    positions = position_ids[:, 0].cpu()[:, torch.tensor(token_ids) == model.config.image_token_id]
    return positions[1:] - positions[0]


def _check_model(model: Any, name: str) -> None:
    if getattr(getattr(model, "config", None), "model_type", None) not in IMAGE_MODEL_TYPES:
        raise ValueError(
            f"{name} has an image, but `model` is a {type(model).__name__}. Images need Qwen3.5, Gemma 4 or Mistral 3, "
            "loaded with AutoModelForImageTextToText"
        )


def _load_image(part: dict[str, Any], name: str) -> Any:
    source = next((part[key] for key in _IMAGE_KEYS if part.get(key) is not None), None)
    source = source.get("url") if isinstance(source, dict) else source
    if hasattr(source, "shape"):
        return source
    try:
        return load_image(os.fspath(source) if isinstance(source, os.PathLike) else source, timeout=60)
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(f"{name} cannot be read from {source!r:.100}: {error!s:.100}") from error
