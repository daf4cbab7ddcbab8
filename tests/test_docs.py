"""The manual's code runs, and what it points to is there. check_docs.py runs its commands."""

import re
from functools import partial
from pathlib import Path

import huggingface_hub
import pytest
import torch

from support.docs_marks import NOT_RUN, reason_for
from support.docs_pages import (
    FOR_CONTRIBUTORS,
    PAGES,
    ROOT,
    anchors_in,
    prose_of,
    relative_links_in,
    snippets_in,
    snippets_of,
    text_of,
)
from support.docs_runner import PROGRAMS, is_long, run_page, to_run

each_page = pytest.mark.parametrize("page", PAGES)
FUSED = r"backend +cpu.*\nfused +yes\n"
# What each page prints with tiny random models. A page that is not here has to print something.
# On all of them, a slow path is an error.
PRINTS = {
    "docs/chat.md": r"(?s)(\S.*\n){4}",
    "docs/api.md": FUSED + r"low_bit +q5_k\nkv_cache +int8\n(?s:.*)\n6 tokens in \d+ bytes",
    "docs/contributing.md": r"'Normalize': 1.*\[\[1\., 1\., 1\., 1\.\]\]",
    "docs/ecosystem.md": r"'generated_text': .The capital of France is",
    "docs/gguf.md": FUSED + r"low_bit +sym_int4",
    "docs/importing.md": FUSED + r"low_bit +\w+_int4",
    # test_register_family.py compares the model that it fuses with stock.
    "docs/development/families.md": r"^$",
    "docs/quantization.md": FUSED + r"(?s:.*)MB \(.*q6_k",
    "docs/models.md": r"France\?<\|im_end\|>\n<\|im_start\|>assistant\n.",
}


@pytest.mark.grad
@pytest.mark.parametrize("page", [each for each in PAGES if to_run(each) and not is_long(each)])
def test_python_blocks_run(page, tmp_path, monkeypatch, request):
    # A model without a stand-in is an error, and not a download.
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    # Tiny models gain nothing from threads, and on a busy machine wait for them.
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    assert re.search(PRINTS.get(page, r"\S"), run_page(page, tmp_path))


@each_page
def test_every_block_runs_or_has_a_reason(page):
    assert not re.search(r"```|~~~", prose_of(text_of(page))), "a fence that is not understood"
    left = [
        str(each)
        for each in to_run(page)
        if each.kind != "python" and not (each.kind == "shell" and each.words[0] in PROGRAMS)
    ]
    assert not left, "Give these a reason in tests/support/docs_marks.py."


@each_page
def test_python_blocks_are_whole(page):
    blocks = (each for each in snippets_of(page) if each.kind == "python")
    assert not [each for each in blocks if "..." in re.sub(r'".*?"|#.*', "", each.code)]


@pytest.mark.parametrize("page", NOT_RUN)
def test_no_reason_is_stale(page):
    codes = [each.code for each in snippets_of(page)]
    for start, reason in NOT_RUN[page].items():
        assert any(code.startswith(start) for code in codes), start
        if covered := re.match(r"is covered by (\S+)", reason):
            assert (ROOT / covered[1]).is_file()


def test_what_is_left_to_ci_is_there():
    script = text_of(".ci/run") + text_of(".ci/long")
    for each in (each for page in PAGES for each in snippets_of(page)):
        if ".ci/" in (reason_for(each) or ""):
            program = re.search(r"run\.py ((-m )?\S+)", each.code)[1]
            assert program in script or Path(program).name in text_of("tests/check_examples.py"), (
                each
            )


@each_page
def test_links_resolve(page):
    for link in relative_links_in(text_of(page)):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors_in(text_of(target)), link


@each_page
def test_named_files_exist(page):
    folders = r"src|csrc|tests|scripts|benchmarks|examples|docs|\.ci"
    paths = re.findall(rf"(?<![\w/.-])(?:{folders})/[\w/.-]*[\w/]", text_of(page))
    assert not [path for path in paths if not (ROOT / path).exists()]


def test_the_readme_links_to_every_page():
    """Or for a contributors' page, to the one that lists them."""
    listed = {f"docs/{link}" for link in relative_links_in(text_of("docs/contributing.md"))}
    linked = {*relative_links_in(text_of("README.md")), *listed.intersection(FOR_CONTRIBUTORS)}
    assert set(PAGES) - linked == {"README.md"}


def test_reading_a_page():
    text = (
        "# A `b.c`, d\n# A `b.c`, d\n[x](y.md#z) `[u](v)` [w](https://example.org)\n"
        "1. Step\n   ```bash\n   # note\n   one \\\n     two\n   three\n   ```\n"
        "```console\n$ four\noutput\n```\n~~~\nbare\n~~~\n"
    )
    assert anchors_in(text) == ["a-bc-d", "a-bc-d-1"]
    assert relative_links_in(text) == ["y.md#z"]
    assert [(each.line, each.kind, each.code) for each in snippets_in(text, "page")] == [
        (7, "shell", "one two"),
        (9, "shell", "three"),
        (12, "shell", "four"),
        (16, "", "bare\n"),
    ]
