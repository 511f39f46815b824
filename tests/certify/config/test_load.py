import pytest

from certify.core.errors import UsageError
from certify.core.schema import Layout, Sampling
from certify.loading import load_config, shipped_configs


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides, encoding="utf-8"):
        path = tmp_path / "run.yaml"
        path.write_bytes(text.encode(encoding))
        return load_config(str(path), overrides)

    return load


@pytest.mark.parametrize("name", ["default", "default.yaml", "configs/default.yaml"])
def test_the_shipped_default_is_the_defaults_from_any_folder(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "default").mkdir()
    assert load_config(name) == load_config(None)


@pytest.mark.parametrize("name", shipped_configs())
def test_every_shipped_config_loads(name):
    assert load_config(name).model.weights is not None


def test_a_file_wins_over_a_shipped_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "default.yaml").write_text("steps: 3")
    assert load_config("default.yaml").steps == 3


def test_an_unknown_config_suggests_a_shipped_one():
    with pytest.raises(UsageError, match=r"Did you mean default\?"):
        load_config("defualt")


def test_overrides_merge_into_the_file_and_the_last_wins(load):
    config = load(
        "generation: {layout: {tp: 2}}\nsampling: {top_k: 5}\nprompts: a.txt",
        "generation.layout={pp: 4}",
        "generation.kernels.linear=pkg.mod:fn",
        "tolerance.gen_kl_error=2e-3",
        "sampling.top_k=null",
        "steps=1",
        "+steps=010",
        "prompts=../run #2: a=b.txt",
    )
    assert config.generation.layout == Layout(tp=2, pp=4)
    assert config.generation.kernels == {"linear": "pkg.mod:fn"}
    assert config.tolerance == {"gen_kl_error": 0.002}
    assert (config.sampling.top_k, config.steps) == (None, 10)
    assert config.prompts == "../run #2: a=b.txt"


@pytest.mark.parametrize("text", [":0:0", "16:8", "1", "007", "1.10", "True", "0,1", ""])
def test_environment_variables_stay_as_written(load, text):
    in_file = load(f"training:\n  options:\n    env:\n      X: {text}")
    overridden = load("", f"training.options.env.X={text}")
    assert in_file.training.options == overridden.training.options == {"env": {"X": text}}


def test_engine_options_are_typed(load):
    config = load("training: {options: {eps: 1e-8, on: off, day: 2026-01-02, n: '1', l: [1_000]}}")
    expected = {"eps": 1e-8, "on": False, "day": "2026-01-02", "n": "1", "l": [1000]}
    assert config.training.options == expected


def test_empty_sections_are_their_defaults(load):
    assert load("model:\ntraining:\n  layout:\n  kernels:\n  options:\n") == load_config(None)
    assert load("training:\n  options:\n    env:\n").training.options == {"env": {}}
    assert load("sampling: {seed: 1}", "sampling=null").sampling == Sampling()


def test_an_override_leaves_the_other_user_of_an_anchor_alone(load):
    config = load(
        "generation: &side {stack: stock, engine: a, layout: {tp: 2}}\n"
        "training: {engine: b, <<: *side}",
        "generation.layout.tp=4",
    )
    assert (config.training.stack, config.training.engine) == ("stock", "b")
    assert (config.generation.layout.tp, config.training.layout.tp) == (4, 2)


def test_the_first_of_two_merged_maps_wins_with_what_it_inherits(load):
    text = "a: &a {n: 1}, b: &b {<<: *a}, c: &c {<<: *a, n: 2}, d: {<<: [*b, *c]}"
    assert load(f"training: {{options: {{{text}}}}}").training.options["d"] == {"n": 1}


def test_a_file_from_windows_reads_like_a_clean_one(load):
    assert load("steps: 2\r\nprompts: é.txt\r\n", encoding="utf-16") == load(
        "steps: 2\nprompts: é.txt\n"
    )


@pytest.mark.parametrize(
    ("overrides", "weights"),
    [
        ([], "checkpoint"),
        (["model.weights=synthetic"], "synthetic"),
        (["model.name=tiny-moe"], "synthetic"),
    ],
)
def test_weights_follow_the_model(overrides, weights):
    assert load_config(None, overrides).model.weights == weights


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sampling:\n  temprature: 1", r"line 2: unknown key .*Did you mean temperature\?"),
        ("top_k: 1", r"Did you mean sampling.top_k\?"),
        ("sampling.top_k: 1", "nest keys"),
        ("steps: 1\nsuite: fast", r"line 2: suite=.fast.*quick, standard, full"),
        ("steps: 1\n\nsteps: 2", "line 3: duplicate key .steps., first set on line 1"),
        ("training:\n  layout: {context_parallel_size: 2}", "is training.layout.cp"),
        ("lora: {rnk: 2}", "line 1: unknown key .lora.rnk.. Did you mean rank?"),
        ("lora: {targets: 2}", "line 1: lora.targets=2 is not valid"),
        ("lora: true", "lora is a section. Set one of its keys, such as lora.rank"),
        ("model: tiny-moe", "model is a section.*model.name"),
        ("model:\n  name: tiny-moe\n  weights: checkpoint", "line 3: .*has no checkpoint"),
        ("tolerance: {gen_kl: 1}", r"unknown key .*Did you mean gen_kl_error\?"),
        ("tolerance: {}", "at least one entry"),
        ("steps: true", "steps=true .* whole number"),
        ("steps: '2'", "Remove the quotes"),
        ("model:\n  name:", "line 2: model.name is empty"),
        ("model:\n  name:\xa0a", "line 2: .*no-break space"),
        ("timeout: 1e999", "finite"),
        ("sampling: {top_p: 1.5}", "less than or equal to 1"),
        ("training: {options: {env: [A]}}", "map of variables"),
        ("model:\n\tname: a", "line 2: .*tab"),
        ("steps: 1\n---\nsteps: 2", "line 2: .*second document"),
        ("steps: 1\nprompts: \x1b", r"line 2: .*U\+001B"),
        ("- steps", "not a config"),
        ("prompts: !!python/name:os.getcwd ''", "tag .* not supported"),
        ("a: &a [*a]", "limit"),
        ("a: &a {<<: *a}", "needs another map"),
        pytest.param("a: " + "[" * 5000, "limit of 32", id="deep"),
        pytest.param("#" * (2**20 + 1), "limit of 1 MiB", id="large"),
        pytest.param(
            "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(25)),
            "limit of 100,000 values",
            id="aliases",
        ),
    ],
)
def test_a_bad_file_is_named_with_the_cause(load, text, message):
    with pytest.raises(UsageError, match=rf"run\.yaml.*{message}"):
        load(text)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("steps", "not key=value"),
        ("model..name=a", "not key=value"),
        ("steps=many", "whole number"),
        ("steps.count=1", "whole number"),
        ("trainig.stack=stock", r"Did you mean training\?"),
        ("training.layout={tp: 2", "invalid YAML"),
        ("precision.dtype=bfloat16", "bf16, fp16, fp32"),
    ],
)
def test_a_bad_override_is_blamed_and_not_the_file(load, override, message):
    with pytest.raises(UsageError, match=f"^Override .*{message}"):
        load("steps: 1", override)
