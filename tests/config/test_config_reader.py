import base64
import json
import tracemalloc

import config_fuzz
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zeropp.config import load_config, read_config, reader
from zeropp.errors import ConfigError

CLEAN = {
    "train_batch_size": 8,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 0.001, "betas": [0.9, 0.95]}},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu"},
        "stage3_prefetch_bucket_size": 500000000,
    },
}
TEXT = json.dumps(CLEAN, indent=2)

SAVED_AS = {
    "bom": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": ("// note\n" + TEXT).replace("\n", "\r").encode(),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16 without a bom": TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "a windows-1252 comment": ("// réglé\n" + TEXT).encode("cp1252"),
    "comments": TEXT.replace("8,", "8, # a\n /* b */ // c").encode(),
    "trailing commas": TEXT.replace("true", "true,").replace("0.95", "0.95,").encode(),
    "no commas": TEXT.replace(",", "").encode(),
    "no quotes": TEXT.replace('"', "").encode(),
    "python": TEXT.replace('"', "'").replace("true", "True,").encode(),
    "no-break spaces": TEXT.replace(" ", "\xa0").encode(),
    "a code fence": f"```json\n{TEXT}\n```".encode(),
    "5e8": TEXT.replace("500000000", "5e8").encode(),
    "quoted 5e8": TEXT.replace("500000000", '"5e8"').encode(),
    "a fractional size": TEXT.replace("500000000", "500000000.4").encode(),
    "quoted numbers": TEXT.replace("0.001", '"1e-3"').replace(": 3", ': "3"').encode(),
    "whole floats": TEXT.replace(": 8", ": 8.0").replace(": 3", ": 3.0").encode(),
    "letter case": TEXT.replace("AdamW", "adamw").replace("cpu", "CPU").encode(),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_files_as_people_save_them(name, tmp_path):
    path = tmp_path / "ds.json"
    path.write_bytes(SAVED_AS[name])
    assert SAVED_AS[name] != TEXT.encode()
    assert load_config(path, 2) == load_config(CLEAN, 2)


def test_inline_text_and_base64():
    encoded = base64.urlsafe_b64encode(TEXT.encode()).decode()
    assert read_config(TEXT) == read_config(encoded) == read_config(encoded.rstrip("=")) == CLEAN


def test_the_callers_dict_is_not_shared():
    read_config(CLEAN)["bf16"]["enabled"] = False
    assert CLEAN["bf16"]["enabled"] is True


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1,\n"a": 2}', "key 'a' twice"),
        ('{"a": 1,\n"a": 2,}', "key 'a' twice"),
        ('{\n"a": {"b": 1}\n', "not valid JSON.*line 3"),
        (" ", "is empty"),
        ("[1]", "not a list"),
        ("{ /* open", "ends inside a comment"),
        ("{a: 1e999}", "too large"),
        ("[" * 100_000, "nested more than 16"),
        ("{a:\n" * 20_000, "nested more than 16"),
        ('{"a":' * 17 + "1" + "}" * 17, "nested more than 16"),
        (json.dumps({"a": [0] * 10_000}), "more than 10,000 values"),
        ("{a: " + "1" * 50_000 + "," * 50_000, "lines of more than 4096"),
    ],
    ids=lambda value: value[:20],
)
def test_unreadable_files_are_named(text, message, tmp_path):
    path = tmp_path / "ds.json"
    path.write_text(text)
    with pytest.raises(ConfigError, match=f"ds.json.*{message}"):
        read_config(path)


def test_missing_files_and_folders(tmp_path):
    with pytest.raises(ConfigError, match="ds_config.*No such file"):
        read_config("ds_config.json")
    with pytest.raises(ConfigError, match="Is a directory"):
        read_config(tmp_path)
    with pytest.raises(ConfigError, match="not a NoneType"):
        read_config(None)


def test_oversized_configs_are_refused_in_little_memory(tmp_path):
    weights = tmp_path / "model.bin"
    with weights.open("wb") as file:
        file.truncate(2**32)
    cycle, doubling = {}, []
    cycle["self"] = cycle
    for _ in range(14):
        doubling = [doubling] * 10
    tracemalloc.start()
    try:
        for source in (weights, cycle, {"a": doubling}, {"a": range(10**12)}):
            with pytest.raises(ConfigError, match="larger than 128 KiB|more than"):
                read_config(source)
        assert tracemalloc.get_traced_memory()[1] < 16 * reader.MAX_BYTES
    finally:
        tracemalloc.stop()


WORDS = st.text(max_size=6).filter(lambda text: not text.endswith(","))
TREES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=10,
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.dictionaries(WORDS, TREES, max_size=4))
def test_a_comment_changes_no_value(tree):
    text = json.dumps(tree, indent=1)
    assert read_config(text) == read_config(text + " // note") == tree


@pytest.mark.slow
def test_fuzzed_configs_give_settings_or_our_error(tmp_path):
    accepted = sum(config_fuzz.run_case(seed, tmp_path / "ds.json") for seed in range(1000))
    assert 50 < accepted < 950
