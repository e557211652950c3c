"""Tiny random vision models, pictures for them, and transformers' own pass as the reference."""

import io

import av
import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from groupmesh.config.vision import Vision
from groupmesh.media.marks import marks_of
from groupmesh.media.store import MediaStore
from groupmesh.models.chat import ChatFormat
from groupmesh.vision.processor import MediaProcessor
from tests.support.builders import ROOT
from tests.support.models import BOS, EOS, make_tokenizer

_QWEN = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_ROWS = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_SMOL = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_ROWS]
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{% if m.content is string %}"
    "{{ m.content }}{% else %}{% for part in m.content %}{% if part.type == 'text' %}"
    "{{ part.text }}{% else %}PART{% endif %}{% endfor %}{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
_TOWER = {"hidden_size": 64, "intermediate_size": 24, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 1, "image_size": 32, "patch_size": 8}


def family_setting(folder):
    """LLaVA's is the one that the docs show."""
    return f"{folder}/family.py:Llava" if (folder / "family.py").exists() else None


def make_vision_model(folder, kind, width=32):
    """`sliding` is a Qwen2-VL whose attention keeps it off the tuned path. LLaVA slides on it."""
    is_qwen = kind not in ("idefics3", "llava")
    part = "<|vision_start|><|{{ part.type }}_pad|><|vision_end|>" if is_qwen else "<image>"
    tokenizer = make_tokenizer(_TEMPLATE.replace("PART", part))
    tokenizer.add_special_tokens({"extra_special_tokens": _QWEN if is_qwen else _SMOL})
    ids = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": EOS}
    text = {"vocab_size": 304, "hidden_size": width, "intermediate_size": 48, **ids}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    text |= {"max_position_embeddings": 4096}
    if is_qwen:
        sections = [width // 16, 3 * width // 32, 3 * width // 32]
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0}
        text["rope_parameters"] |= {"mrope_section": sections}
        if kind == "sliding":
            text |= {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
        tower = {"depth": 2, "num_heads": 2, "embed_dim": 16, "hidden_size": width}
        if kind == "qwen2_5_vl":
            tower = {"depth": 2, "num_heads": 2, "hidden_size": 16, "out_hidden_size": width}
            tower |= {"intermediate_size": 24, "fullatt_block_indexes": [1], "window_size": 56}
        names = ("vision_start", "vision_end", "image", "video")
        given = {
            f"{name}_token_id": tokenizer.convert_tokens_to_ids(token)
            for name, token in zip(names, _QWEN, strict=True)
        }
        processor = transformers.Qwen2VLImageProcessorPil()
    elif kind == "idefics3":
        tower, given = _TOWER, {"image_token_id": tokenizer.convert_tokens_to_ids("<image>")}
        text |= {"model_type": "llama"}
        edges = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
        processor = transformers.Idefics3ImageProcessorPil(**edges)
    else:
        page = (ROOT / "docs/vision.md").read_text()
        (folder / "family.py").write_text(page.partition("```python")[2].partition("```")[0])
        tower = _TOWER | {"model_type": "clip_vision_model", "image_size": 56, "patch_size": 14}
        given = {"image_token_id": tokenizer.convert_tokens_to_ids("<image>")}
        given |= {"vision_feature_layer": -1}
        text |= {"model_type": "mistral", "sliding_window": 20}
        processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 56}, crop_size=56)
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        kind.replace("sliding", "qwen2_vl"), text_config=text, vision_config=tower, **given
    )
    model = AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    for saved in (model, tokenizer, processor):
        saved.save_pretrained(folder)
    if kind == "idefics3":
        (folder / "processor_config.json").write_text(
            '{"image_seq_len": 4, "processor_class": "Idefics3Processor"}'
        )
    return folder


def noise(seed, width=56, height=56):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def film(frames, rate=10, format="mp4", codec="mpeg4"):
    with av.open(file := io.BytesIO(), "w", format=format) as container:
        stream = container.add_stream(codec, rate=rate)
        stream.width, stream.height = frames[0].size
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
    return file.getvalue()


class Gallery:
    """A model with a store of pictures."""

    def __init__(self, folder, media):
        self.folder, self.store = folder, MediaStore(media)
        self.settings = Vision(family=family_setting(folder))
        self.chat = ChatFormat(folder, None, MediaProcessor.of(folder, self.settings, media))
        self.family = self.chat.media_processor.family
        self.plain = AutoModelForImageTextToText.from_pretrained(folder).eval()

    def image(self, seed, width=56, height=56):
        return str(self.store.add_image(saved(noise(seed, width, height))))

    def video(self, seed, frames=5):
        images = [noise(seed + index, 84, 56) for index in range(frames)]
        return str(self.store.add_video(images, Vision(video_fps=1.5)))

    def context(self, text):
        return self.chat.context([{"role": "user", "content": text}])

    def inputs(self, ids, text):
        """For transformers, from the tokens and the marks alone."""
        model, given = self.plain, {"input_ids": torch.tensor([ids])}
        shown = [(m.kind, *self.store.frames(m)) for m in marks_of([{"content": text}])]
        images = [frames[0] for kind, frames, _ in shown if kind == "image"]
        processor, is_qwen = self._processor(), model.config.model_type.startswith("qwen")
        if images:
            nested = model.config.model_type == "idefics3"
            given |= processor([images] if nested else images, return_tensors="pt")
        if videos := [(frames, shape) for kind, frames, shape in shown if kind == "video"]:
            pixels, grids = zip(*(_patches(frames, processor) for frames, _ in videos), strict=True)
            given |= {"pixel_values_videos": torch.cat(pixels)}
            given |= {"video_grid_thw": torch.tensor(grids)}
            if model.config.model_type == "qwen2_5_vl":
                given["second_per_grid_ts"] = torch.tensor([2 / s.fps for _, s in videos])
        if is_qwen:
            tokens, config = given["input_ids"], model.config
            kinds = (tokens == config.image_token_id) + 2 * (tokens == config.video_token_id)
            given["mm_token_type_ids"] = kinds.int()
        return given

    def log_probs(self, ids, text, places):
        """Of the tokens at those places."""
        self.plain.model.rope_deltas = None
        log_probs = self.plain(**self.inputs(ids, text)).logits[0].log_softmax(-1)
        return log_probs[[place - 1 for place in places], [ids[place] for place in places]]

    def _processor(self):
        names = {"idefics3": "Idefics3", "llava": "CLIP"}
        name = names.get(self.plain.config.model_type, "Qwen2VL")
        return getattr(transformers, f"{name}ImageProcessorPil").from_pretrained(self.folder)


def _patches(frames, processor):
    """Square by square, since transformers' processor for video needs torchvision."""
    frames = frames + frames[-1:] * (len(frames) % 2)
    video = (np.stack(frames) / 255 - processor.image_mean) / processor.image_std
    times, rows, columns = len(frames) // 2, video.shape[1] // 14, video.shape[2] // 14
    corners = [
        (2 * time, 14 * (row + down), 14 * (column + across))
        for time in range(times)
        for row in range(0, rows, 2)
        for column in range(0, columns, 2)
        for down in (0, 1)
        for across in (0, 1)
    ]
    squares = [
        video[t : t + 2, y : y + 14, x : x + 14].transpose(3, 0, 1, 2) for t, y, x in corners
    ]
    return torch.tensor(np.stack(squares)).float().flatten(1), (times, rows, columns)
