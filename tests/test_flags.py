"""Flags follow the environment live, guards override it, and the docs list them all."""

import logging
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import sot
from sot import flags, report

FLAGS = {name: flag for name, flag in vars(flags).items() if isinstance(flag, flags.Flag)}
SETTINGS = [
    ("MIN_GRAPH_SIZE", "min_graph_size", "3", 3),
    ("STRICT_MODE", "strict", "Yes", True),
    ("SOT_BACKEND", "backend", "eager", "eager"),
    ("SOT_IR_MODE", "ir_mode", "aten", flags.IrMode.ATEN),
    ("SOT_IR_MODE", "ir_mode", "PIR_API", flags.IrMode.PRIM),
    ("SOT_CACHE_SIZE", "cache_size", " 5 ", 5),
    ("SOT_ALLOW_DYNAMIC_SHAPE", "allow_dynamic_shape", "off", False),
    ("ENABLE_TO_STATIC", "enabled", "0", False),
]


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in FLAGS:
        monkeypatch.delenv(name, raising=False)
    flags.settings()
    yield
    monkeypatch.undo()
    flags.settings()


def test_defaults():
    found = flags.settings()
    assert (found.min_graph_size, found.cache_size, found.backend) == (10, 32, "auto")
    assert (found.strict, found.allow_dynamic_shape, found.enabled) == (False, True, True)
    assert flags.SOT_REPLAY_MEMORY.get() == 1024
    assert flags.SOT_CACHE_DIR.get().name == "dy2st"


@pytest.mark.parametrize(("name", "field", "text", "value"), SETTINGS)
def test_environment_is_live(monkeypatch, name, field, text, value):
    before = flags.settings()
    monkeypatch.setenv(name, text)
    assert getattr(flags.settings(), field) == FLAGS[name].get() == value
    monkeypatch.setenv(name, "")
    assert flags.settings() is before
    monkeypatch.setenv(name, text)
    assert flags.settings() is not before
    monkeypatch.delenv(name)
    assert flags.settings() is before


@pytest.mark.parametrize(("name", "field", "text", "value"), SETTINGS)
def test_equal_values_are_one_object(monkeypatch, name, field, text, value):
    with FLAGS[name].guard(value):
        guarded = flags.settings()
    assert getattr(guarded, field) == value
    monkeypatch.setenv(name, text)
    assert flags.settings() is guarded


def test_unchanged_flags_are_not_parsed_again(monkeypatch):
    monkeypatch.setenv("MIN_GRAPH_SIZE", "4")
    before = flags.settings()
    with monkeypatch.context() as patch:
        patch.delattr(flags.Flag, "get")
        assert flags.settings() is before


def test_environment_without_a_raw_dictionary():
    script = (
        "import os, sys; os.environ = dict(os.environ); del sys.modules['sot.flags']\n"
        "from sot.flags import settings\n"
        "assert settings().min_graph_size == 10\n"
        "os.environ['MIN_GRAPH_SIZE'] = '2'\n"
        "assert settings().min_graph_size == 2"
    )
    subprocess.run([sys.executable, "-c", f"import sot.flags; {script}"], check=True)


def test_guard_overrides_the_environment(monkeypatch):
    with flags.min_graph_size_guard(1):
        monkeypatch.setenv("MIN_GRAPH_SIZE", "7")
        assert flags.settings().min_graph_size == 1
    assert flags.settings().min_graph_size == 7


def test_guard_is_reentrant_and_restores_on_error():
    outer = flags.min_graph_size_guard(1)
    with outer, flags.min_graph_size_guard(2):
        with pytest.raises(KeyError), outer:
            assert flags.settings().min_graph_size == 1
            raise KeyError
        assert flags.settings().min_graph_size == 2
    assert flags.settings().min_graph_size == 10


def test_guard_decorates_a_recursive_function():
    @flags.cache_size_guard(4)
    def sizes(depth):
        return [*(sizes(depth - 1) if depth else []), flags.SOT_CACHE_SIZE.get()]

    assert sizes(2) == [4, 4, 4]
    assert sizes.__name__ == "sizes"
    assert flags.SOT_CACHE_SIZE.get() == 32


def test_guards_can_end_in_any_order():
    first, second = flags.min_graph_size_guard(1), flags.min_graph_size_guard(2)
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert flags.settings().min_graph_size == 2
    assert flags.settings().min_graph_size == 10


def test_guard_reaches_other_threads():
    seen = []
    with flags.backend_guard("eager"):
        thread = threading.Thread(target=lambda: seen.append(flags.settings().backend))
        thread.start()
        thread.join()
    assert seen == ["eager"]


@pytest.mark.parametrize(
    ("name", "text", "accepts"),
    [
        ("MIN_GRAPH_SIZE", "ten", "0 or more"),
        ("MIN_GRAPH_SIZE", "-1", "0 or more"),
        ("SOT_CACHE_SIZE", "0", "1 or more"),
        ("STRICT_MODE", "maybe", "true"),
        ("SOT_IR_MODE", "onnx", "TORCH, ATEN, PRIM"),
        ("SOT_LOG_LEVEL", "loud", "debug, info"),
    ],
)
def test_bad_variable_is_named_on_every_call(monkeypatch, name, text, accepts):
    monkeypatch.setenv(name, text)
    for _ in range(2):
        with pytest.raises(ValueError, match=f"{name} must be .*{accepts}.*'{text}'"):
            flags.settings()


@pytest.mark.parametrize("name", FLAGS)
def test_every_flag_is_checked_by_a_wrapped_call(monkeypatch, name):
    wrapped = sot.symbolic_translate(torch.sin, backend="eager")
    wrapped(torch.ones(1))
    monkeypatch.setenv(name, "~plenty-of-it")
    with pytest.raises(ValueError, match=f"^{name}.*'~plenty-of-it'"):
        wrapped(torch.ones(1))


@pytest.mark.parametrize("flag", [flags.SOT_REPLAY_MEMORY, flags.SOT_CACHE_LIMIT])
def test_sizes_take_units(monkeypatch, flag):
    sizes = {"0": 0, "64": 64, "2GiB": 2048, "1.5 g": 1536, "512Mi": 512, "2GB": 1907, "0gb": 0}
    for text, mebibytes in sizes.items():
        monkeypatch.setenv(flag.name, text)
        assert flag.get() == mebibytes
    for text in ("-1", "-2GiB", "1.5", "100KiB", "2 gigs", "GiB", "inf", "9" * 400):
        with pytest.raises(ValueError, match=f"{flag.name} must be .*such as 2GiB"):
            flag.guard(text)


@pytest.mark.parametrize("name", ["auto", "hostgraph", "eager", "inductor", "aot_eager"])
def test_backends_are_named_in_any_case(monkeypatch, name):
    monkeypatch.setenv("SOT_BACKEND", name.upper())
    resolve = sot.backends.resolve
    assert resolve(flags.settings().backend) is resolve(name.title()) is resolve(name)


@pytest.mark.parametrize("value", [1.5, [], ""])
@pytest.mark.parametrize("name", FLAGS)
def test_bad_guard_value_is_named(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        FLAGS[name].guard(value)


def test_ir_mode_is_one_mode():
    modes = flags.IrMode
    assert flags.settings().ir_mode is modes.TORCH
    assert [modes.LEGACY_IR, modes.PIR_EXE, modes.PIR_API] == list(modes)
    with pytest.raises(ValueError, match="SOT_IR_MODE must be one of"):
        flags.ir_mode_guard(modes.ATEN | modes.PRIM)


@pytest.mark.parametrize("flag", [flags.SOT_CACHE_DIR, flags.SOT_EXPORT])
def test_a_folder_is_a_path(monkeypatch, tmp_path, flag):
    monkeypatch.setenv(flag.name, "~/graphs")
    assert flag.get() == Path.home() / "graphs"
    with flag.guard(os.fspath(tmp_path)):
        assert flag.get() == tmp_path


def test_log_level_shows_records_and_is_undone(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        with flags.log_level_guard("INFO"):
            report.logger.info("shown")
            report.logger.debug("too fine")
        report.logger.info("too late")
    assert capsys.readouterr().err == "shown\n"
    assert report.logger.level == logging.NOTSET


def test_log_level_leaves_output_to_the_programs_handlers(monkeypatch, caplog, capsys):
    monkeypatch.setenv("SOT_LOG_LEVEL", "debug")
    flags.settings()
    report.logger.debug("once")
    assert caplog.messages == ["once"]
    assert capsys.readouterr().err == ""


def test_docs_list_every_flag_with_its_default_and_guard():
    page = (Path(__file__).parents[1] / "docs" / "flags.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| `?(.*?)`? \| `(\w+)` \|", page, re.MULTILINE)
    assert [name for name, _, _ in rows] == list(FLAGS)
    for name, default, guard in rows:
        flag = FLAGS[name]
        assert getattr(sot, guard) == flag.guard
        if name != "SOT_CACHE_DIR" or not os.environ.get("XDG_CACHE_HOME"):
            with flag.guard(None if default == "unset" else default):
                assert flag.get() == flag.default
