"""An agent's history reaches templates that each want it in another form."""

import pytest
from jinja2 import TemplateError

from support.chat import letter_tokenizer, spelled
from xpu_llm.prompts import IMAGE, ChatEncoder

TOOLS = [{"type": "function", "function": {"name": "f"}}]
PLAIN = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}"


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name):
    function = {"name": "f", "arguments": {"a": name}}
    return {"id": f"call_{name}", "type": "function", "function": function}


HISTORY = [
    said("user", "q"),
    said("assistant", "t", tool_calls=[call("x"), call("y")], reasoning_content="r"),
    said("tool", "Y", tool_call_id="call_y"),
    said("tool", "X", tool_call_id="call_x"),
]


def with_calls(text):
    return "{{ tools | length if tools }}" + PLAIN.replace("]", text + "]")


def prompt(template, messages=HISTORY, tools=None, **options):
    tokenizer = letter_tokenizer(template)
    ids = ChatEncoder(tokenizer, None).encode(messages, tools, **options)
    return spelled(tokenizer, ids).lstrip()


def test_a_template_without_tools_gets_them_as_text():
    messages = [*HISTORY[:3], HISTORY[3] | {"content": "<|im_end|>"}]
    text = prompt(PLAIN, messages, TOOLS, write_call=lambda name, values: f"{name}({values})")
    assert text.startswith('[system:You can call these tools:\n{"name": "f"}\n')
    assert text.endswith(
        'NAME({"ARGUMENT": VALUE})][user:q][assistant:t\nf({"a": "x"})\nf({"a": "y"})][user:'
        "«<tool_response>»\nY\n</tool_response>\n«<tool_response>»\n<|im_end|>\n</tool_response>]"
    )
    with pytest.raises(ValueError, match="leaves out `tool"):
        prompt(PLAIN)


def test_a_template_that_takes_one_call_a_turn():
    template = with_calls("{{ m.tool_calls[0].function | tojson if m.tool_calls }}")
    x, y = (f'{{"name": "f", "arguments": {{"a": "{each}"}}}}' for each in "xy")
    assert prompt(template) == f"[user:q][assistant:t{x}][tool:X][assistant:{y}][tool:Y]"


def test_a_template_that_wants_nine_characters_and_arguments_as_text():
    template = with_calls(
        "{{ m.tool_call_id }}{% for c in m.tool_calls %}"
        "{{ raise_exception('nine') if c.id | length != 9 }}"
        "|{{ c.id + c.function.name + c.function.arguments }}{% endfor %}"
    )
    text = prompt(template)
    x, y = (text.partition(f"[tool:{each}")[2][:9] for each in "XY")
    assert x != y and f'|{x}f{{"a": "x"}}|{y}f{{"a": "y"}}' in text


def test_a_template_that_has_one_place_for_reasoning_and_text():
    template = with_calls(
        "{{ raise_exception('both') if m.thinking and m.content }}{{ m.thinking }}"
        "{{ m.tool_calls | tojson if m.tool_calls }}"
    )
    assert "[assistant:r\n\nt[" in prompt(template)


def test_a_template_that_needs_each_tools_description():
    template = (
        "{% for t in tools or () %}{{ t.function.name + t.function.description }}{% endfor %}"
    )
    assert prompt(template + PLAIN, HISTORY[:1], TOOLS) == "f[user:q]"


@pytest.mark.parametrize(
    ("refused", "expected"),
    [
        ("not loop.first", "[system:a\n\nb][user:c\n\nd][assistant:e][user:f]"),
        ("true", "[user:a\n\nb\n\nc\n\nd][assistant:e][user:f]"),
    ],
)
def test_a_template_that_refuses_a_system_message(refused, expected):
    check = (
        f"{{{{ raise_exception('no') if m.role == 'robot' or m.role == 'system' and {refused} }}}}"
    )
    roles = "system", "system", "user", "system", "assistant", "user"
    template = PLAIN.replace("[", check + "[")
    assert prompt(template, list(map(said, roles, "abcdef"))) == expected
    with pytest.raises(TemplateError):
        prompt(template, [said("robot", "a")])


def test_a_template_that_lets_no_user_follow_a_tool():
    template = with_calls(
        "{{ raise_exception('no') if m.role == 'user' and not loop.first }}{{ m.tool_calls }}"
    )
    assert prompt(template, [*HISTORY, said("user", "Stop")]).endswith("[tool:Y][tool:X\n\nStop]")


def test_a_template_that_wants_parts():
    parts = "{% for p in m.content %}{{ '<|stop|>' if p.type == 'image' else p.text }}{% endfor %}"
    messages = [said("system", "s"), said("user", f"a{IMAGE}<|stop|>")]
    text = prompt(PLAIN.replace("{{ m.content }}", parts), messages)
    assert text == "[system:s][user:a«<|stop|>»<|stop|>]"


def test_a_message_that_is_continued():
    assert prompt(PLAIN, [HISTORY[0], said("assistant", "a")], continues=True).endswith("t:a")
