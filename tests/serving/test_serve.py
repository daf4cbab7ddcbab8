"""`xpu-llm serve`, through the official client, on loopback."""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from unittest import mock

import openai
import pydantic
import pytest
from gguf import GGMLQuantizationType

from support import TESTS, VOCABULARY, greedy, tiny
from support.cli import command, saved, words
from support.gguf_writer import converted
from xpu_llm import SlowPathWarning, explain, serving
from xpu_llm.backends.cpu import CpuPlan
from xpu_llm.backends.ops import RopeAppend
from xpu_llm.cli import main
from xpu_llm.cli.model import ModelOptions
from xpu_llm.serving import app
from xpu_llm.serving.apis.chat import ChatBody
from xpu_llm.serving.engine import Engine, EngineOptions
from xpu_llm.serving.guards import Access
from xpu_llm.serving.model import ServedModel

CACHE_TOKENS = 1024
JSON = {"Content-Type": "application/json", "Authorization": "Bearer unused"}
HOSTS = ["Proxy.example"]
BODY_LIMIT = 16 << 20
_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'robot' %}{{ raise_exception('no robots') }}{% endif %}"
    "{{ m.role }} {{ m.content }} {% endfor %}assistant"
)


def chat(text):
    return [{"role": "user", "content": text}]


def loaded(folder):
    return ModelOptions(str(folder), device="cpu").load()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A float model that never ends an answer, and a tokenizer with a word for each token."""
    return saved(tmp_path_factory.mktemp("model"), tiny(), _TEMPLATE)


@pytest.fixture(scope="module")
def alone(folder):
    """The greedy answer of `generate`."""
    model, tokenizer = loaded(folder)
    assert explain(model).low_bit == "auto"

    def answer(text, count):
        ids = tokenizer(f"user {text} assistant", return_tensors="pt").input_ids
        return tokenizer.decode(greedy(model, ids, count)[0, ids.shape[1] :])

    return answer


def wait_until(condition):
    # Only so that a failure is not a hang.
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Client:
    def __init__(self, port):
        self.port = port
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1",
            api_key="unused",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def ask(self, text, stream=False, **options):
        """The answer, and why it ended."""
        reply = self.client.chat.completions.create(
            model="tiny", messages=chat(text), stream=stream, **options
        )
        if not stream:
            return reply.choices[0].message.content, reply.choices[0].finish_reason
        choices = [chunk.choices[0] for chunk in reply]
        return "".join(each.delta.content or "" for each in choices), choices[-1].finish_reason

    def send(self, path, body, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        text = body if isinstance(body, str) else json.dumps(body)
        connection.request("POST", path, text, JSON | headers)
        return connection


class Server(Client):
    """In this process, on a thread. A test can hold the model in its steps."""

    def __init__(self, engine, port):
        super().__init__(port)
        self.engine, self.scheduler = engine, engine.manager.scheduler
        self.steps = []
        """Whether each was fused and paged, and its sequences."""
        self._is_held, run = False, CpuPlan.run

        def spy(plan, step, *arguments):
            # A step for the head alone has no cache.
            if threading.current_thread().name == "batching" and step.kv.layers:
                is_fused = any(isinstance(op, RopeAppend) for op in plan.ops)
                is_paged = step.batch.block_table is not None
                self.steps.append((is_fused and is_paged, step.batch.sequences))
                wait_until(lambda: not self._is_held)
            return run(plan, step, *arguments)

        self.spy = mock.patch.object(CpuPlan, "run", spy)

    @property
    def requests(self):
        return len(self.engine._readers)

    @property
    def pages(self):
        return self.scheduler.pager.used

    def hold(self):
        wait_until(lambda: self.requests == self.pages == 0)
        self.steps, self._is_held = [], True

    def release(self):
        self._is_held = False


@contextmanager
def running(model, tokenizer, queue=256, **limits):
    limits = EngineOptions(cache_tokens=CACHE_TOKENS, step_tokens=512, **limits)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        Engine(model, tokenizer, limits) as engine,
        ThreadPoolExecutor(1) as pool,
    ):
        server = Server(engine, listener.getsockname()[1])
        http = app.Server(ServedModel(engine, "tiny"), Access(HOSTS, queue=queue))
        server.outcome = pool.submit(http.run, [listener])
        try:
            with server.spy:
                yield server
        finally:
            server.release()
            http.should_exit = True


@pytest.fixture(scope="module")
def server(folder):
    with running(*loaded(folder)) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
def test_eight_at_a_time_on_the_paged_kernels(server, alone, stream):
    texts = [words(i, 3 + 11 * i) for i in range(8)]
    server.hold()
    with ThreadPoolExecutor(8) as pool:
        asked = [pool.submit(server.ask, t, stream, max_tokens=8 + i) for i, t in enumerate(texts)]
        wait_until(lambda: server.requests == 8 or any(each.done() for each in asked))
        server.release()
    expected = [(alone(text, 8 + i), "length") for i, text in enumerate(texts)]
    assert [each.result() for each in asked] == expected
    paged, sequences = zip(*server.steps, strict=True)
    assert all(paged) and max(sequences) == 8


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages(server, stream):
    server.hold()
    before = server.engine.stats().answer_tokens
    body = {"messages": chat(words(1, 20)), "max_tokens": 900, "stream": stream}
    connection = server.send("/v1/chat/completions", body)
    wait_until(lambda: server.pages > 0)
    connection.close()
    wait_until(lambda: server.requests == 0)
    server.release()
    wait_until(lambda: server.pages == 0)
    assert server.engine.stats().answer_tokens - before < 900


def test_a_full_queue_refuses_at_once(folder):
    with running(*loaded(folder), queue=1, batches=False) as server, ThreadPoolExecutor(2) as pool:
        server.hold()
        asked = [pool.submit(server.ask, "w9", max_tokens=2)]
        wait_until(lambda: server.steps)
        asked += [pool.submit(server.ask, "w10", max_tokens=2)]
        wait_until(lambda: server.requests == 2)
        with pytest.raises(openai.RateLimitError, match="--max-queue"):
            server.ask("w11")
        server.release()
        assert [each.result()[1] for each in asked] == ["length"] * 2
        assert server.ask("w11", max_tokens=1)[1] == "length"


@pytest.mark.parametrize(
    ("path", "sign"),
    [("chat/completions", b'"delta": {}'), ("messages", b"ping"), ("responses", b"in_progress\n")],
)
def test_a_stream_is_not_silent_while_it_waits(server, monkeypatch, path, sign):
    monkeypatch.setattr(app, "_KEEP_ALIVE_SECONDS", 0.01)
    server.hold()
    body = {"messages": chat("w9"), "max_tokens": 1}
    body = {"input": "w9", "max_output_tokens": 1} if path == "responses" else body
    reply = server.send(f"/v1/{path}", body | {"stream": True}).getresponse()
    assert len(list(islice((line for line in reply if sign in line), 3))) == 3
    server.release()
    assert re.search(rb"\[DONE\]|message_stop|response.incomplete", reply.read())


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_ends_before_a_stop_string(server, alone, stream):
    whole = alone("w9", 12)
    # From within one token to within the next.
    stop = " ".join(whole.split()[5:7])[1:-1]
    answer = server.ask("w9", stream, max_tokens=12, stop=["never", stop])
    assert answer == (whole[: whole.index(stop)], "stop")
    assert server.ask("w9", stream, max_tokens=12, stop=f"{whole[-3:]}!") == (whole, "length")


def test_each_request_has_its_own_sampling(server, alone):
    options = [{"temperature": 1.5, "seed": 1}, {"temperature": 1.5, "seed": 2}, {"temperature": 0}]
    options += [{"top_p": 0}, {"logit_bias": {"77": 100}}]

    def ask(each):
        return server.ask("w9", max_tokens=8, **each)[0]

    with ThreadPoolExecutor(len(options)) as pool:
        first, second, cold, narrow, biased = pool.map(ask, options)
    assert cold == narrow == alone("w9", 8) and biased == " ".join(["w77"] * 8)
    assert len({first, second, cold}) == 3 and ask(options[0]) == first


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_other_endpoints(server, alone):
    client, expected = server.client, alone("w9", 4)
    assert [model.id for model in client.models.list()] == ["tiny"]
    text = client.completions.create(model="tiny", prompt="user w9 assistant", max_tokens=4)
    assert (text.model, text.usage.total_tokens) == ("tiny", 7)
    assert text.choices[0].text == f" {expected}"
    response = client.responses.create(model="tiny", input="w9", max_output_tokens=4)
    assert response.output_text == expected


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("prompt", "answer"), [(CACHE_TOKENS, None), (3000, 1), (5, CACHE_TOKENS)])
def test_an_over_long_request(server, prompt, answer, stream):
    with pytest.raises(
        openai.BadRequestError, match=f"too long.*--cache-tokens allows {CACHE_TOKENS}"
    ):
        server.ask(words(0, prompt), stream, max_tokens=answer)


def test_a_request_may_fill_the_cache(server):
    assert len(server.ask(words(0, CACHE_TOKENS - 5))[0].split()) == 3


def test_malformed_requests(server):
    call = {"role": "assistant", "tool_calls": [{}]}
    changes = [
        ({"model": "another/model"}, "pinned"),
        ({"messages": None}, "messages"),
        ({"messages": ["hello"]}, "messages"),
        ({"messages": [{"content": "w9"}]}, "role"),
        ({"messages": chat([{"type": "input_audio"}])}, "text and images"),
        ({"messages": chat("\ud800")}, "surrogate"),
        ({"messages": [call]}, "tool call"),
        ({"messages": [{"role": "robot", "content": "w9"}]}, "no robots"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": "hot"}, "temperature"),
        ({"stop": [""]}, "stop"),
        ({"n": 129}, "`n`"),
        ({"response_format": {"type": "xml"}}, "json_schema"),
        ({"logit_bias": {str(VOCABULARY): 1}}, "logit_bias"),
        ({"generation_config": "{}"}, "generation_config"),
        ({"chat_template_kwargs": {"tokenize": False}}, "tokenize"),
    ]
    cases = [
        ("/v1/chat/completions", {"messages": chat("w9")} | each, why) for each, why in changes
    ]
    cases += [
        ("/v1/chat/completions", "{", "JSON"),
        ("/v1/completions", {"prompt": " "}, "no tokens"),
        ("/v1/responses", {"input": [{"role": "user"}, {"type": "function_call"}]}, "malformed"),
        ("/reset", {}, "Not Found"),
    ]
    for path, body, why in cases:
        response = server.send(path, body).getresponse()
        assert 400 <= response.status < 500 and why in response.read().decode(), body


def test_a_long_field_is_checked_only_as_far_as_its_first_fault():
    fields = dict.fromkeys(["messages", "tools", "stop"], [1] * 9)
    fields |= dict.fromkeys(["logit_bias"], dict.fromkeys("123", "x"))
    with pytest.raises(pydantic.ValidationError) as raised:
        ChatBody.model_validate(fields)
    assert raised.value.error_count() == len(fields)


def test_only_its_own_hosts_are_served(server):
    def reply_to(host):
        body = {"prompt": "w9", "max_tokens": 1}
        return server.send("/v1/completions", body, Host=host).getresponse()

    for host in "other.example", "localhost.other.example:80", "127.0.0.1.example", "[", "":
        reply = reply_to(host)
        assert reply.status == 403 and "--allowed-host" in json.load(reply)["error"]["message"]
    for host in f"LocalHost:{server.port}", "127.0.0.1", "[::1]:80", "proxy.example:443":
        assert reply_to(host).status == 200


def test_a_form_that_any_web_page_can_post_is_refused(server):
    body, kind = {"prompt": "w9", "max_tokens": 1}, {"Content-Type": "text/plain"}
    assert 400 <= server.send("/v1/completions", body, **kind).getresponse().status < 500


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_body_is_refused_before_its_end(server, chunked):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
    size = {"Transfer-Encoding": "chunked"} if chunked else {"Content-Length": str(100 << 20)}
    connection.request("POST", "/v1/completions", headers=JSON | size)
    if chunked:
        connection.send(b"%x\r\n%s\r\n" % (BODY_LIMIT + 1, b" " * (BODY_LIMIT + 1)))
    reply = connection.getresponse()
    assert reply.status == 413 and "16 MiB" in json.load(reply)["error"]["message"]


def test_the_body_limit_is_exact_and_a_client_can_read_the_refusal(server):
    body = json.dumps({"prompt": "w9", "max_tokens": 1})
    assert server.send("/v1/completions", body.ljust(BODY_LIMIT)).getresponse().status == 200
    with pytest.raises(openai.APIStatusError, match="16 MiB"):
        server.ask("w" * BODY_LIMIT)


def test_errors_are_in_openais_form(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    for path, status in ("/nowhere", 404), ("/v1/completions", 405):
        connection.request("GET", path)
        reply = connection.getresponse()
        assert (reply.status, json.load(reply)["error"]["type"]) == (
            status,
            "invalid_request_error",
        )
    connection.request("GET", "/health")
    assert json.load(connection.getresponse()) == {"status": "ok"}
    for body in "", "[]", "[" * 100_000, '{"prompt": "w9", "logprobs": 21}', '{"top_p": NaN}':
        reply = server.send("/v1/completions", body).getresponse()
        assert reply.status == 400 and json.load(reply)["error"]["message"]


def test_the_command_serves_until_ctrl_c_ends_it_during_an_answer(folder, tmp_path):
    line = [sys.executable, TESTS / "support/spied_server.py", "serve", folder, "--port=0"]
    line += ["--name=tiny", "--device=cpu", "--cache-tokens=64", "--allowed-host=proxy.example"]
    line += ["--api-key=unused", "--allowed-origin=http://page.example/"]
    log, hold, held = (tmp_path / name for name in ("log", "hold", "held"))
    with log.open("w") as file:
        environment = os.environ | {"SPIED": str(tmp_path), "OMP_NUM_THREADS": "1"}
        process = subprocess.Popen(line, stdout=file, stderr=file, env=environment)
    try:
        wait_until(lambda: "/v1\n" in log.read_text() or process.poll() is not None)
        printed = log.read_text()
        assert "Serving tiny at http://127.0.0.1:" in printed, printed
        client, body = Client(int(printed.split("127.0.0.1:")[1].split("/")[0])), {"prompt": "w9"}
        for host, status in ("proxy.example", 200), ("other.example", 403):
            assert client.send("/v1/completions", body, Host=host).getresponse().status == status
        reply = client.send("/v1/completions", body, Authorization="", Origin="http://page.example")
        reply = reply.getresponse()
        assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (
            401,
            "http://page.example",
        )
        hold.touch()
        connection = client.send("/v1/completions", body)
        wait_until(held.exists)
        process.send_signal(signal.SIGINT)
        assert "stopped" in connection.getresponse().read().decode()
        hold.unlink()
        assert process.wait(120) == 0
    finally:
        process.kill()
        process.wait()
    assert "Traceback" not in log.read_text() and "Warning" not in log.read_text()
    line = r"POST /v1/completions 200 in .* s: prompt 1 tokens \(0 cached\), answer 63 tokens, .*/s"
    assert re.search(line, log.read_text())


def test_a_model_that_is_not_fused_is_served_by_its_forward(folder, alone):
    model, tokenizer = loaded(folder)
    model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    with pytest.warns(SlowPathWarning) as warned, running(model, tokenizer, request_tokens=99) as s:
        answers = [s.ask("w9", max_tokens=3, logit_bias=bias)[0] for bias in (None, {"77": 100})]
        with pytest.raises(openai.BadRequestError, match="--max-model-len allows 99"):
            s.ask("w9", max_tokens=97)
    assert any("not wholly fused" in str(each.message) for each in warned)
    assert answers == [alone("w9", 3), "w77 w77 w77"]


def test_without_batching_requests_take_turns(folder, alone):
    with running(*loaded(folder), batches=False) as server, ThreadPoolExecutor(2) as pool:
        server.hold()
        asked = [pool.submit(server.ask, text, max_tokens=4) for text in ("w9", "w10")]
        wait_until(lambda: server.requests == 2)
        server.release()
        assert [each.result()[0] for each in asked] == [alone("w9", 4), alone("w10", 4)]
    assert set(server.steps) == {(True, 1)}


@pytest.mark.parametrize("stream", [False, True])
def test_the_server_ends_when_its_scheduler_dies(folder, stream):
    with running(*loaded(folder)) as server:
        server.scheduler.step = mock.Mock(side_effect=RuntimeError("no device"))
        with pytest.raises(openai.APIError, match="no device"):
            server.ask("w9", stream)
        with pytest.raises(ValueError, match=r"The server stopped.*no device"):
            server.outcome.result(120)


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as stopped:
        main(["serve", "--port=0", *map(str, arguments)])
    (line,) = capsys.readouterr().err.splitlines()
    assert stopped.value.code == 2
    return line


def test_bad_arguments_fail_with_one_line(folder, capsys, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in refusal(capsys, folder, "--port", taken.getsockname()[1])
    assert "There is no" in refusal(capsys, folder / "absent.gguf")
    assert "sym_int4" in refusal(capsys, folder, "--low-bit=int3")
    assert "--api-key" in refusal(capsys, folder, "--api-key=")
    assert "not an origin" in refusal(capsys, folder, "--allowed-origin=page.example")
    assert "of its own" in refusal(capsys, folder, "--adapter=a=b", "--adapter=a=c")
    assert "doctor" in refusal(capsys, folder, "--device=xpu:7")
    monkeypatch.setattr(serving, "find_spec", lambda name: None if name == "uvicorn" else name)
    assert 'needs uvicorn. In the folder of xpu_llm, run pip install ".[serve]"' in refusal(
        capsys, folder
    )


def test_a_model_that_does_not_load_fails_with_one_line(folder, tmp_path, capsys):
    assert "has no config.json" in refusal(capsys, tmp_path)
    assert (
        "Lower --max-model-len"
        in command("serve", folder, "--port=0", "--max-model-len=4000").failure
    )


def test_which_weights_a_model_gets(folder, tmp_path):
    assert explain(ModelOptions(str(folder), "none", device="cpu").load()[0]).low_bit is None
    ModelOptions(str(folder), "nf4", device="cpu").load()[0].save_low_bit(tmp_path)
    with pytest.raises(ValueError, match="--tokenizer"):
        ModelOptions(str(tmp_path), device="cpu").load()
    model, _ = ModelOptions(str(tmp_path), None, "int8", "cpu", tokenizer=str(folder)).load()
    assert (explain(model).low_bit, explain(model).kv_cache) == ("nf4", "int8")
    path = converted(tiny(intermediate_size=64), GGMLQuantizationType.Q8_0).write(
        tmp_path / "a.gguf"
    )
    model, tokenizer = ModelOptions(str(path), device="cpu", tokenizer=str(folder)).load()
    assert explain(model).low_bit == "sym_int8" and tokenizer.chat_template == _TEMPLATE
