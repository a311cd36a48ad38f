import os
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from planning_support import B200, H100, SECOND_H100, fake_engines, problem, write

from cudnn_srelu.errors import Unsupported
from cudnn_srelu.planning import active, engine_config, explain_problem, pinned, select, selection, settings
from cudnn_srelu.problem import CPU, KNOWN_GPUS


@pytest.fixture(autouse=True)
def engines(monkeypatch):
    yield from fake_engines(monkeypatch)


@pytest.fixture
def pins(tmp_path):
    def write_pins(*rules, name="pins.yaml", exact=False):
        lines = [f"version: 1\nexact: {exact}\nrules:", *(f"  - {{{rule}}}" for rule in rules)]
        return write(tmp_path / name, "\n".join(lines))

    return write_pins


def chosen(device=H100, **workload):
    picked = select(problem(**workload), device)
    return picked.engine, picked.knobs["tile"]


@pytest.mark.parametrize(
    ("device", "first"), [(CPU, "reference"), (H100, "mma"), *((KNOWN_GPUS[a], "cudnn") for a in (100, 103, 120))]
)
def test_only_the_first_engine_is_asked_when_it_accepts(engines, device, first):
    engines["mma"].refusal = None
    assert chosen(device) == (first, 64)
    assert {name: engine.asked for name, engine in engines.items() if engine.asked} == {first: [None]}


@pytest.mark.parametrize("variant", [{"backward": True}, {"grouping": "contiguous"}])
def test_only_a_users_pin_asks_cudnn_for_backward_and_grouped(engines, pins, variant):
    chosen(B200, **variant)
    with engine_config(pins("engine: cudnn")):
        chosen(B200, **variant)
    assert engines["cudnn"].asked == [None, {}]


def test_a_gpu_never_falls_back_to_the_reference(engines):
    for name in ("cudnn", "hopper", "triton", "cudnn_expanded"):
        engines[name].refusal = f"{name} says no"
    with pytest.raises(Unsupported, match=r"no engine can run .* sm90 .*hopper says no.*triton says no"):
        chosen()
    assert not engines["reference"].asked
    with pinned("reference"):
        assert chosen() == ("reference", 64)


def test_the_variable_forces_an_engine_or_fails_with_its_reason(engines, monkeypatch):
    assert chosen() == ("hopper", 64)
    monkeypatch.setenv("CUDNN_SRELU_ENGINE", " Triton")
    assert chosen() == ("triton", 64)
    engines["triton"].refusal = "M is odd"
    with pytest.raises(Unsupported, match=r"triton, demanded by CUDNN_SRELU_ENGINE, cannot run .*M is odd"):
        chosen(m=3)
    monkeypatch.setenv("CUDNN_SRELU_ENGINE", "tritn")
    with pytest.raises(ValueError, match=r"CUDNN_SRELU_ENGINE is 'tritn'.*did you mean 'triton'"):
        chosen()
    monkeypatch.setenv("CUDNN_SRELU_ENGINE", "")
    assert chosen() == ("hopper", 64)


def test_precedence(pins, monkeypatch):
    monkeypatch.setenv("CUDNN_SRELU_ENGINE_CONFIG", str(pins("engine: triton, knobs: {tile: 128}")))
    assert chosen() == ("triton", 128)
    with engine_config(pins("engine: cudnn", "engine: triton, knobs: {tile: 256}", name="inner.yaml")):
        assert chosen() == ("cudnn", 64)
        monkeypatch.setenv("CUDNN_SRELU_ENGINE", "triton")
        assert chosen() == ("triton", 256)
        with pinned("hopper", {"tile": 512}):
            assert chosen() == ("hopper", 512)
    assert chosen() == ("triton", 128)


def test_the_first_matching_rule_wins_and_ranges_are_inclusive(pins):
    path = pins("match: {m: [2, 16]}, engine: triton", "match: {m: [1, 17]}, engine: cudnn")
    with engine_config(path):
        assert [chosen(m=m)[0] for m in (1, 2, 16, 17, 18)] == ["cudnn", "triton", "triton", "cudnn", "hopper"]


@pytest.mark.parametrize(
    ("match", "workload"),
    [
        ("arch: [sm80, sm100]", {"device": KNOWN_GPUS[80]}),
        ("format: mxfp8", {"format": "mxfp8"}),
        ("format: fp8", {"format": "fp8"}),
        ("n: 64", {"n": 64}),
        ("k: 64", {"k": 64}),
        ("l: [2, 8]", {"l": 8}),
        ("operation: backward", {"backward": True}),
        ("grouping: masked", {"grouping": "masked"}),
        ("expected_m: 4", {"grouping": "masked", "expected_m": 4}),
        ("expected_m: 4", {"grouping": "contiguous", "l": 4}),
        ("a_dtype: [bfloat16, fp16]", {"a_dtype": "bf16"}),
        ("d_dtype: torch.float8_e4m3fn", {"d_dtype": "mxfp8"}),
        ("activation: none", {"activation": "none"}),
        ("bias: true", {"bias": True}),
    ],
)
def test_each_match_key_tells_problems_apart(pins, match, workload):
    with engine_config(pins(f"match: {{{match}}}, engine: cudnn_expanded")):
        assert (chosen(**workload)[0], chosen()[0]) == ("cudnn_expanded", "hopper")


def test_a_pin_that_cannot_run_is_an_error_unless_it_may_fall_back(engines, pins):
    engines["cudnn"].refusal = "wrong GPU"
    with engine_config(pins("engine: cudnn")), pytest.raises(Unsupported, match=r"pins\.yaml:4, cannot run.*wrong GPU"):
        chosen()
    with engine_config(pins("engine: cudnn, fallback: true")):
        assert chosen()[0] == "hopper"
    with engine_config(pins("engine: cudnn, fallback: true", "engine: triton")):
        assert chosen()[0] == "triton"


def test_a_failed_build_tries_the_next_candidates_and_then_warns(engines, pins):
    engines["hopper"].unbuildable = (64,)
    assert chosen() == ("hopper", 128)
    engines["hopper"].unbuildable, engines["cudnn"].refusal = (64, 128, 256), "wrong GPU"
    with pytest.warns(UserWarning, match="hopper failed to build.*tile 64 does not compile"):
        assert chosen(m=2) == ("triton", 64)
    with engine_config(pins("engine: hopper")), pytest.raises(Unsupported, match="tile 64 does not compile"):
        chosen(m=2)


@pytest.mark.filterwarnings("error")
def test_an_engine_that_switches_itself_off_gets_no_second_warning(engines):
    def build(*_):
        engines["hopper"].refusal = "this Triton is too new"
        raise Unsupported("this Triton is too new")

    engines["hopper"].build, engines["cudnn"].refusal = build, "wrong GPU"
    assert chosen()[0] == "triton"


def test_a_bug_in_an_engine_is_not_taken_for_a_refusal(engines):
    engines["hopper"].build = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        chosen()


@pytest.mark.parametrize(("written", "warns"), [("9.20", 0), ("'9.20.1'", 0), ("9.2", 1), ("9.20.0", 1), ("9.29", 1)])
def test_a_pin_from_another_cudnn_warns(pins, monkeypatch, written, warns):
    monkeypatch.setattr("cudnn_srelu.engines.cudnn.native.backend_version", lambda: "9.20.1")
    with engine_config(pins(f"engine: cudnn, cudnn_version: {written}")), warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert chosen(B200)[0] == chosen(B200)[0] == "cudnn"
    assert len(seen) == warns
    assert all(f"pins.yaml:4 was made for cuDNN {written}, and this one is 9.20.1" in str(w.message) for w in seen)


def test_exact_reaches_the_engine(engines, pins):
    chosen()
    with engine_config(pins(exact=True)):
        chosen()
    assert [built.exact for built, _, _ in engines["hopper"].built] == [False, True]


def test_plans_follow_an_edited_file_and_are_built_once(engines, pins):
    plans = []
    for tile in (128, 256, 128):
        with engine_config(pins(f"engine: triton, knobs: {{tile: {tile}}}")):
            assert chosen() == ("triton", tile)
            plans.append(select(problem(), H100).plan)
    assert plans[0] is plans[2] is not plans[1]
    assert len(engines["triton"].built) == 2


def test_plans_follow_the_file_that_the_variable_names(pins, monkeypatch):
    monkeypatch.setattr(active, "_SECONDS_BETWEEN_LOOKS", 0)
    path = pins("engine: triton")
    monkeypatch.setenv("CUDNN_SRELU_ENGINE_CONFIG", str(path))
    before = settings()
    assert chosen()[0] == "triton" and settings() == before
    pins("engine: cudnn")
    assert chosen()[0] == "cudnn" and settings() != before
    path.unlink()
    assert chosen()[0] == "cudnn"
    monkeypatch.setenv("CUDNN_SRELU_ENGINE_CONFIG", str(path.with_name("other.yaml")))
    with pytest.raises(ValueError, match=r"other\.yaml: cannot read"):
        chosen()


def test_a_block_ends_with_an_exception_too(pins):
    before = settings()
    with pytest.raises(KeyError), engine_config(pins("engine: triton")):
        raise KeyError
    assert settings() == before


def test_threads_follow_the_main_one_but_keep_their_own_blocks_to_themselves():
    inside, seen = threading.Event(), threading.Event()

    def in_own_block():
        with pinned("cudnn"):
            inside.set()
            seen.wait(30)
            return chosen()[0]

    with pinned("triton"), ThreadPoolExecutor(2) as pool:
        own = pool.submit(in_own_block)
        inside.wait(30)
        others = chosen()[0], pool.submit(chosen).result()[0]
        seen.set()
        assert (own.result(), *others) == ("cudnn", "triton", "triton")


def test_racing_threads_build_one_plan_for_each_device(engines):
    build = engines["hopper"].build
    engines["hopper"].build = lambda *arguments: time.sleep(0.02) or build(*arguments)
    with ThreadPoolExecutor(8) as pool:
        plans = list(pool.map(lambda device: select(problem(), device).plan, [H100, SECOND_H100] * 4))
    assert len(set(plans)) == len(engines["hopper"].built) == 2


def test_the_cache_is_bounded():
    first = select(problem(n=1), H100).plan
    for n in range(2, selection.CACHE_SIZE + 2):
        select(problem(n=n), H100)
    assert select(problem(n=1), H100).plan is not first


def test_an_explanation_agrees_with_the_selection_and_builds_nothing(engines, pins):
    engines["cudnn"].refusal = "wrong GPU"
    with engine_config(pins("engine: cudnn, fallback: true", "engine: triton, knobs: {tile: 256}")):
        told = explain_problem(problem(), H100)
        assert not any(engine.built for engine in engines.values())
        assert (told.engine, told.plan["tile"]) == chosen() == ("triton", 256)
    assert told.chosen_by.endswith("pins.yaml:5")
    assert [line.split("/")[-1] for line in told.passed_over] == ["pins.yaml:4: wrong GPU"]
    assert set(told.declined) == {"cudnn", "mma", "reference"}
    assert [each.engine for each in told.candidates] == [
        "triton",
        *["hopper"] * 4,
        *["triton"] * 3,
        *["cudnn_expanded"] * 4,
    ]
    assert all(part in str(told) for part in ("matmul", "1. triton {tile: 256}", "cudnn: wrong GPU", "not present"))


def test_planning_for_hopper_does_not_import_cudnn():
    program = """
import sys
from planning_support import H100, FakePlan, problem
from cudnn_srelu.engines import hopper
from cudnn_srelu.planning import select

hopper.build = lambda asked, *_: FakePlan(asked)
print(select(problem(), H100).engine, [name for name in sys.modules if name == "cudnn" or "engines.cudnn" in name])
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.stdout.strip() == "hopper []", done.stderr
