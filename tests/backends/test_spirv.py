import build_spirv


def test_the_shipped_spirv_was_built_from_these_sources():
    shipped = build_spirv.SOURCES_HASH.read_text().strip()
    assert shipped == build_spirv.sources_hash(), "Run scripts/build_spirv.py."
