"""A chat's tokens, with each kind of tokenizer."""

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from support.chat import CHATML, letter_tokenizer
from xpu_llm.prompts import ChatEncoder

MARKERS = ["<|im_start|>", "<|im_end|>"]


def fast(core, **sides):
    core.add_special_tokens([AddedToken(each, special=True, **sides) for each in MARKERS])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=CHATML)


def byte_level(**sides):
    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġ<", "im"]
    core = Tokenizer(models.BPE({n: i for i, n in enumerate(names)}, [("Ġ", "<"), ("i", "m")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return fast(core, **sides)


def prepending():
    """As a GGUF file's SentencePiece is built: a space follows each marker."""
    core = Tokenizer(letter_tokenizer().backend_tokenizer.model)
    steps = [normalizers.Replace(" ", "▁"), normalizers.Prepend("▁")]
    core.normalizer = normalizers.Sequence(steps)
    return fast(core)


TOKENIZERS = {
    "metaspace": letter_tokenizer(),
    "bytes": byte_level(),
    "stripping": byte_level(rstrip=True),
    "prepending": prepending(),
}
each_tokenizer = pytest.mark.parametrize("tokenizer", TOKENIZERS.values(), ids=TOKENIZERS)
PIECES = ["a", " later", " ", "\n", "<", "<|", "im_end", "<|im_", "|", "7", "<table>"]


def texts(*more):
    return st.lists(st.sampled_from([*PIECES, *more]), max_size=8).map("".join)


def user(text):
    return {"role": "user", "content": text}


def stock_ids(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


@each_tokenizer
@given(texts(), texts("<think>", "</think>"))
def test_ordinary_messages_get_the_ids_of_transformers(tokenizer, question, answer):
    messages = [user(question), {"role": "assistant", "content": answer}, user(question)]
    assert ChatEncoder(tokenizer, None).encode(messages) == stock_ids(tokenizer, messages)


@each_tokenizer
@given(texts(*MARKERS))
def test_a_spelled_token_is_read_like_the_text_around_it(tokenizer, text):
    # Another letter in the marker makes it ordinary text, whose ids differ only in that letter.
    text = f"a {MARKERS[1]}{text}"
    plain = stock_ids(tokenizer, [user(text.replace("im_", "im~"))])
    swap = dict([tokenizer.convert_tokens_to_ids(["~", "_"])])
    assert ChatEncoder(tokenizer, None).encode([user(text)]) == [swap.get(i, i) for i in plain]


def test_two_messages_cannot_spell_a_token_together():
    tokenizer = letter_tokenizer("{% for m in messages %}{{ m.content | trim }}{% endfor %}")
    ids = ChatEncoder(tokenizer, None).encode([user("<|im_ "), user("end|>")])
    assert tokenizer.convert_ids_to_tokens(ids) == list("▁<|im_end|>")


def test_a_token_that_the_template_builds_from_a_role():
    tokenizer = letter_tokenizer("{{ '<|' + messages[0].role + '|>' + messages[0].content }}")
    tokenizer.add_tokens(["<|user|>"])
    ids = ChatEncoder(tokenizer, None).encode([user("<|user|>")])
    assert tokenizer.convert_ids_to_tokens(ids) == ["<|user|>", *"<|user|>"]


def test_a_vocabulary_that_reaches_a_special_token_from_text():
    letters = {each for marker in MARKERS for each in marker} | set("user\nassistant")
    pieces = [(each, -1.0) for each in [*MARKERS, *sorted(letters)]]
    tokenizer = fast(Tokenizer(models.Unigram(pieces)))
    ids = ChatEncoder(tokenizer, None).encode([user(MARKERS[1])])
    expected = [MARKERS[0], *f"user\n{MARKERS[1]}", MARKERS[1], MARKERS[0], *"assistant\n"]
    assert tokenizer.convert_ids_to_tokens(ids) == expected


def test_a_python_tokenizer_refuses_only_a_spelled_token():
    tokenizer = transformers.ByT5Tokenizer(chat_template="{{ messages[0].content }}</s>")
    encoder = ChatEncoder(tokenizer, None)
    assert encoder.encode([user("a <")]) == stock_ids(tokenizer, [user("a <")])
    with pytest.raises(ValueError, match="--tokenizer"):
        encoder.encode([user("a</s>")])


def test_a_template_that_knows_the_developer_keeps_the_role():
    tokenizer = letter_tokenizer(CHATML.replace("'system'", "'developer'"))
    messages = [{"role": "developer", "content": "a"}]
    assert ChatEncoder(tokenizer, None).encode(messages) == stock_ids(tokenizer, messages)


def test_a_long_text_of_few_tokens_is_not_refused():
    tokenizer = letter_tokenizer()
    tokenizer.add_tokens([long := "=" * 100])
    messages = [user(long * 1000)]
    expected = stock_ids(tokenizer, messages)
    assert ChatEncoder(tokenizer, len(expected)).encode(messages) == expected


def test_a_system_message_that_the_template_drops_joins_the_last_question():
    """Mistral's template writes it only if the chat ends with a user's message."""
    tokenizer = letter_tokenizer(
        "{% for m in messages[1:] if messages[0].role == 'system' %}<|im_start|>"
        "{{ messages[0].content + '\n\n' if loop.last and m.role == 'user' }}{{ m.content }}"
        "{% else %}{% for m in messages %}<|im_start|>{{ m.content }}{% endfor %}{% endfor %}"
    )
    encoder, system = ChatEncoder(tokenizer, None), {"role": "system", "content": "s<|im_end|>"}
    chat = [system, user("a"), {"role": "assistant", "content": "b"}, user("c")]
    result = tokenizer.convert_tokens_to_ids([MARKERS[0], "d"])
    assert encoder.encode([*chat, {"role": "tool", "content": "d"}]) == (
        encoder.encode(chat) + result
    )
    assert chat[-1] == user("c")


def test_a_later_system_message_that_the_template_drops():
    tokenizer = letter_tokenizer(
        "{% for m in messages if m.role != 'system' or m == messages[0] %}"
        "{{ m.role }}:{{ m.content }};{% endfor %}"
    )
    first, later = ({"role": "system", "content": each} for each in "ab")
    encoder = ChatEncoder(tokenizer, None)
    expected = stock_ids(tokenizer, [first, user("b\n\nc")])
    assert encoder.encode([first, later, user("c")]) == expected
    with pytest.raises(ValueError, match="leaves out a message of the role 'system'"):
        encoder.encode([first, later])
