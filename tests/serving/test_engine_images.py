"""Images in the server's engine, against stock `generate` on the processor's own inputs."""

import io
from contextlib import nullcontext

import pytest
import torch
import transformers
from PIL import Image

from census import tiny_model
from support import EXACT, pair
from support.chat import letter_tokenizer
from support.engines import ask, engine_for
from xpu_llm import SlowPathWarning
from xpu_llm.serving.engine import Job

MARKS = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
QWEN_MARKS = {"vision_start_token": "<boi>", "vision_end_token": "<eoi>", "video_token": "<video>"}
AUDIO_MARKS = {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"}
TEXT = {"vocab_size": 203, "max_position_embeddings": 1024}


def without_videos(processor):
    """A video processor would need torchvision."""
    return type(
        processor.__name__, (processor,), {"check_argument_for_proper_class": lambda *_: None}
    )


def tokenizer_with(marks):
    tokenizer = letter_tokenizer()
    tokenizer.pad_token = "<|endoftext|>"
    tokenizer.add_tokens([*marks.values()], special_tokens=True)
    for name, mark in marks.items():
        vars(tokenizer).update({name: mark, f"{name}_id": tokenizer.convert_tokens_to_ids(mark)})
    return tokenizer


def model_of(kind, **config):
    auto = transformers.AutoModelForImageTextToText
    text = TEXT | ({"vocab_size_per_layer_input": 203} if kind == "gemma4" else {})
    return tiny_model(kind, auto=auto, text_config=text, **config)


def qwen(kind):
    tokenizer = tokenizer_with({"image_token": "<image>", **QWEN_MARKS})
    ids = {f"{name}_id": getattr(tokenizer, f"{name}_id") for name in ["image_token", *QWEN_MARKS]}
    model = model_of(kind, **ids)
    tower = model.config.vision_config
    side = tower.patch_size * tower.spatial_merge_size
    pictures = transformers.Qwen2VLImageProcessorPil(
        size={"shortest_edge": side**2 * 6, "longest_edge": side**2 * 12},
        patch_size=tower.patch_size,
        merge_size=tower.spatial_merge_size,
        temporal_patch_size=tower.temporal_patch_size,
    )
    return (
        model,
        without_videos(transformers.Qwen3VLProcessor)(pictures, tokenizer, None),
        "<boi><image><eoi>",
    )


def idefics3(kind):
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil(), letter_tokenizer()
    )
    model = model_of(kind, image_token_id=processor.image_token_id)
    processor.image_seq_len, side = model.model.image_seq_len, model.config.vision_config.image_size
    processor.image_processor = transformers.Idefics3ImageProcessorPil(
        do_image_splitting=False, max_image_size={"longest_edge": side}, size={"longest_edge": side}
    )
    return model, processor, "<image>"


def gemma3(kind):
    tokenizer = tokenizer_with(MARKS)
    model = model_of(kind, image_token_index=tokenizer.image_token_id, mm_tokens_per_image=4)
    side, count = model.config.vision_config.image_size, model.config.mm_tokens_per_image
    pictures = transformers.Gemma3ImageProcessorPil(size={"height": side, "width": side})
    return model, transformers.Gemma3Processor(pictures, tokenizer, image_seq_length=count), "<boi>"


def gemma4(kind):
    tokenizer, sizes = (
        tokenizer_with(MARKS | AUDIO_MARKS),
        {"hidden_size": 32, "intermediate_size": 32},
    )
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    tower = sizes | heads | {"num_hidden_layers": 1, "patch_size": 2, "pooling_kernel_size": 2}
    model = model_of(kind, image_token_id=tokenizer.image_token_id, vision_config=tower)
    pictures = transformers.Gemma4ImageProcessorPil(
        patch_size=2, pooling_kernel_size=2, max_soft_tokens=70
    )
    processor = without_videos(transformers.Gemma4Processor)(None, pictures, tokenizer, None)
    return model, processor, "<image>"


def picture(seed, width=40, height=60):
    generator = torch.Generator().manual_seed(seed)
    pixels = torch.randint(256, (height // 20, width // 20, 3), generator=generator).byte()
    Image.fromarray(pixels.numpy()).resize((width, height)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.filterwarnings("ignore:running .*on the slower eager path")
@pytest.mark.parametrize(
    ("kind", "make", "pages"),
    [
        ("qwen3_5", qwen, "all"),
        ("idefics3", idefics3, "all"),
        ("gemma4", gemma4, "all"),
        ("gemma3", gemma3, "text"),
        ("qwen3_vl", qwen, "none"),
    ],
)
def test_a_prompt_with_images_is_answered_as_alone(kind, make, pages, runs):
    model, processor, mark = make(kind)
    ours, stock = pair(model)
    with pytest.warns(SlowPathWarning, match="a forward for") if pages == "none" else nullcontext():
        engine = engine_for(ours, processor=processor)
    engine.endings.clear()
    text = f"<|im_start|>{'a' * 70}{mark}or{mark}{'b' * 90}"
    chats = [(text, [picture(0), picture(1, 80, 40)]), (text, [picture(2), picture(1, 80, 40)])]
    chats.append((f"<|im_start|>{'c' * 150}", []))
    jobs = [Job(processor.tokenizer.encode(each), 5, logprobs=0, images=own) for each, own in chats]
    with engine:
        runs.clear()
        answers = [ask(engine, job)[0] for job in jobs] + ask(engine, *jobs)
        assert runs.fused and engine.stats().pages_used == 0
    assert answers[0].scores != answers[1].scores
    # Another image in the same place shares only the text before it.
    assert answers[1].cached <= 64
    reuses = [each.cached >= 128 for each in answers[3:]]
    assert reuses == [pages == "all", pages == "all", pages != "none"]
    for answer, (text, files) in zip(answers, chats * 2, strict=True):
        images = [[Image.open(io.BytesIO(each)) for each in files]] if files else None
        inputs = processor(text=[text], images=images, return_tensors="pt")
        options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
        alone = stock.generate(**inputs, max_new_tokens=5, do_sample=False, **options)
        assert answer.prompt + answer.tokens == alone.sequences[0].tolist()
        expected = torch.cat(alone.logits).log_softmax(1).amax(1).tolist()
        assert [each.logprob for each in answer.scores] == pytest.approx(expected, abs=EXACT)


def test_bad_images_are_refused_before_they_run():
    model, processor, mark = idefics3("idefics3")
    engine = engine_for(pair(model)[0], processor=processor, request_tokens=12)
    Image.new("1", (7000, 7000)).save(huge := io.BytesIO(), "PNG")
    for marks, images, message in [
        (1, [b"text"], "damaged"),
        (1, [picture(0)[:200]], "damaged"),
        (1, [huge.getvalue()], "pixels"),
        (2, [picture(0)], "1 images, and its prompt has 2"),
        (4, [picture(0)] * 4, "too long"),
    ]:
        with pytest.raises(ValueError, match=message):
            engine.prepare([Job(processor.tokenizer.encode(mark * marks), 1, images=images)])
