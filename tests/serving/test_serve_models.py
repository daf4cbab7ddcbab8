"""Images, adapters and a model that only embeds, from the client to the model."""

import base64

import openai
import peft
import pytest
import transformers
from test_engine_images import idefics3, picture

from support import pair, tiny
from support.chat import anthropic_of, http_of, letter_tokenizer, openai_of
from support.engines import ask, engine_for
from xpu_llm.serving.engine import Job

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
PARTS = (
    "{% for m in messages %}{{ m.role }}:{% for p in m.content %}"
    "{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}{% endfor %}"
)


def test_images_reach_the_model_in_their_places():
    model, processor, _ = idefics3("idefics3")
    processor.tokenizer.chat_template = PARTS
    files = [picture(0), picture(1)]
    data = [base64.b64encode(each).decode() for each in files]
    urls, text = [f"data:image/png;base64,{each}" for each in data], {"type": "text", "text": "a"}

    def said(first, second):
        return [{"role": "user", "content": [first, text, second]}]

    with engine_for(pair(model)[0], processor=processor) as engine, http_of(engine) as http:
        client, claude, jobs, prepare = openai_of(http), anthropic_of(http), [], engine.prepare
        ids = processor.tokenizer.encode("user:<image>a<image>")
        (expected,) = ask(engine, Job(ids, 1, images=files, logprobs=0))
        engine.prepare = lambda given: jobs.extend(given) or prepare(given)
        parts = said(*({"type": "image_url", "image_url": {"url": each}} for each in urls))
        reply = client.chat.completions.create(
            model="tiny", messages=parts, max_tokens=1, logprobs=True
        )
        parts = said(*({"type": "input_image", "image_url": each} for each in urls))
        client.responses.create(model="tiny", input=parts, max_output_tokens=1)
        blocks = [{"type": "image", "source": {"type": "base64", "data": each}} for each in data]
        count = claude.messages.count_tokens(model="tiny", messages=said(*blocks)).input_tokens
        assert [(each.prompt, each.images) for each in jobs] == [(ids, files)] * 3
        result = {"type": "tool_result", "tool_use_id": "1", "content": [blocks[0], text]}
        claude.messages.create(model="tiny", messages=said(result, blocks[1]), max_tokens=1)
    assert count == reply.usage.prompt_tokens == len(expected.prompt) > len(ids)
    (score,) = reply.choices[0].logprobs.content
    assert score.logprob == pytest.approx(expected.scores[0].logprob, abs=1e-4)
    last = processor.tokenizer.decode(jobs[-1].prompt)
    assert jobs[-1].images == files and last.count("<image>") == 2 and "<image>\na" not in last


def test_a_request_chooses_an_adapter_as_its_model(tmp_path):
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, lora_alpha=64)
    peft.get_peft_model(tiny(), config).save_pretrained(tmp_path)
    engine = engine_for(pair(tiny())[0], adapters={"tuned": str(tmp_path)})
    with engine, http_of(engine) as http:
        client, options = openai_of(http), {"prompt": [5, 6], "max_tokens": 1, "logprobs": 0}
        assert [each.id for each in client.models.list()] == ["tiny", "tuned"]
        replies = [client.completions.create(model=each, **options) for each in ("tiny", "tuned")]
        expected = ask(engine, *(Job([5, 6], 1, logprobs=0, adapter=e) for e in (None, "tuned")))
        with pytest.raises(openai.BadRequestError, match="'tiny' and 'tuned', and has no 'other'"):
            client.completions.create(model="other", **options)
    plain, tuned = (each.choices[0].logprobs.token_logprobs[0] for each in replies)
    assert [plain, tuned] == pytest.approx([each.scores[0].logprob for each in expected], abs=1e-4)
    assert abs(plain - tuned) > 0.01 and replies[1].model == "tuned"


def test_a_model_that_only_embeds():
    model = pair(tiny("bert", transformers.AutoModel))[0]
    with engine_for(model) as engine, http_of(engine) as http:
        client = openai_of(http)
        reply = client.embeddings.create(model="tiny", input="ab")
        assert reply.usage.prompt_tokens == len(letter_tokenizer().encode("ab"))
        assert len(reply.data[0].embedding) == model.config.hidden_size
        with pytest.raises(openai.BadRequestError, match="/v1/embeddings"):
            client.chat.completions.create(
                model="tiny", messages=[{"role": "user", "content": "a"}]
            )
        assert [http.get(each).status_code for each in ("/health", "/metrics")] == [200, 200]
