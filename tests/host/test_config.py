import pytest
from studies import ANSWER, BASE

from torchrig.core.errors import RigError
from torchrig.study import doctor
from torchrig.study.config.jobs import MAX_JOBS, make_study
from torchrig.study.config.reading import load_settings

CLEAN = "seed: 1\nexperiments:\n  precision: {sizes: [1000], dtypes: [float32]}\n  profiler: {}\n"


def jobs_of(folder, text, **overrides):
    (folder.path / "config/config.yaml").write_bytes(text.encode())
    study = folder.study(**overrides)
    return study.settings.seed, study.jobs


@pytest.mark.parametrize(
    "typed",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        *(CLEAN.replace("float32", word) for word in ("FP32", "fp32", "torch.float32")),
        CLEAN.replace("[", "").replace("]", ""),
        CLEAN.replace("1000", '"1000"').replace(" 1\n", ' "1"\n'),
        CLEAN.replace("1000", "1e3"),
        CLEAN.replace(" {}", ""),
        CLEAN.replace("{}", "~") + "container:\nthreads: ~\n",
    ],
)
def test_a_config_as_people_type_it_means_the_same(folder, typed):
    assert jobs_of(folder, typed) == jobs_of(folder, CLEAN)


def test_the_strings_of_the_command_line_mean_the_same(folder):
    entries = {"precision": {"sizes": ["1000"], "dtypes": "fp32"}, "profiler": "null"}
    assert jobs_of(folder, "experiments: {hardware: {}}", seed="1", experiments=entries) == jobs_of(
        folder, CLEAN
    )
    _, (job,) = jobs_of(folder, CLEAN, experiments={"accuracy": {"trace": "false"}})
    assert job.params == {"trace": False}
    assert [job.name for job in jobs_of(folder, CLEAN, only="profiler")[1]] == ["profiler"]


@pytest.mark.parametrize("typed", ["[3, 64, 64]", "3x64x64", "3 X 64 X 64", "'3, 64, 64'"])
def test_a_shape_is_typed_as_on_the_command_line(folder, typed):
    _, (job,) = jobs_of(folder, f"experiments: {{accuracy: {{input_shape: {typed}}}}}")
    assert job.params == {"input_shape": [3, 64, 64]}


def test_a_later_file_decides_which_experiments_run(folder):
    folder.write("other.yaml", "experiments: {profiler: {}}")
    settings = load_settings([folder.path / "config/config.yaml", folder.path / "other.yaml"])
    assert list(settings.experiments) == ["profiler"]


def test_a_path_may_start_at_home_and_hold_spaces_and_accents(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.path.parent))
    folder.write("mes modèles/é.py", ANSWER)
    spellings = ("mes modèles/é.py", f"~/{folder.path.name}/mes modèles/é.py")
    one, other = (jobs_of(folder, f"experiments: {{a: {{uses: '{name}'}}}}") for name in spellings)
    assert one == other


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("presset: quick", "unknown key presset. Did you mean 'preset'"),
        ("container: {imgae: x}", "unknown key container.imgae. Did you mean 'image'"),
        ("runtime: dokcer", "runtime = 'dokcer'.*Did you mean 'docker'"),
        ("experiments: {precison: {}}", "unknown experiment. Did you mean 'precision'"),
        ("experiments: {precision: {size: 4}}", "experiments.precision.size. Did you mean 'sizes'"),
        (
            "experiments: {precision: {dtypes: [flaot32]}}",
            r"dtypes\[0\] = 'flaot32'.*Did you mean 'float32'",
        ),
        ("experiments: {precision: {sizes: [0]}}", r"sizes\[0\] = 0: must be greater than 0"),
        ("experiments: {precision: {ranks: -1}}", "ranks = -1"),
        ("experiments:\n  precision: {}\n  precision: {}", "line 3: duplicate key 'precision'"),
        ("experiments: {accuracy: {model: 'nope.py:build'}}", "there is no file .*nope.py"),
        ("experiments: {accuracy: {weights: nope.pt}}", "there is no file .*nope.pt"),
        ("experiments: {accuracy: {model: resnet81}}", "Did you mean 'resnet18'"),
        ("experiments: {../up: {uses: precision}}", "not safe as a folder"),
        ("experiments: {'a; rm': {uses: precision}}", "not safe as a folder"),
        ("experiments: {report: {uses: precision}}", "has a target or folder of that name"),
        ("experiments: {precision: {}}\nonly: precison", "Did you mean 'precision'"),
        (
            "experiments: {precision: {}}\nclaims: [{name: a, experiment: precision, metric: m}]",
            "needs `min` or `max`",
        ),
        ("experiments: {collectives: {ranks: 3, nodes: 2}}", "multiple of nodes"),
        ("experiments:\n\tprecision: {}", "Indent with spaces"),
        ("seed:\u00a01\nexperiments: {}", "no-break space"),
    ],
)
def test_a_mistake_is_refused_with_its_key_and_the_nearest_valid_value(folder, text, said):
    with pytest.raises(RigError, match=said):
        jobs_of(folder, text)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["presett=quick"], "Did you mean 'preset'"),
        (["device=tpu"], "'tpu' is not available"),
        (["experiments={collectives: {nodes: 2}}"], "`hosts` lists 0"),
    ],
)
def test_snakemake_refuses_before_anything_is_measured(folder, words, said):
    assert said in folder.config("experiments: {precision: {}}").run(
        "report", "--config", *words, status=2
    )
    assert not folder.attempts()


def test_the_host_reads_parameters_without_running_the_file(folder):
    folder.write(
        "mine.py", "raise SystemExit\ndef run(ctx, *, rate=0.5, names=['a'], on: bool = False): ..."
    )
    _, (job,) = jobs_of(
        folder, "experiments: {a: {uses: mine.py, rate: 1e-3, names: b, 'on': 'yes'}}"
    )
    assert job.params == {"rate": 0.001, "names": ["b"], "on": True}


def test_a_sweep_is_one_job_for_each_combination_up_to_a_limit(folder):
    _, jobs = jobs_of(
        folder, "experiments: {precision: {sweep: {sizes: [64, 128], ranks: [1, 2]}}}"
    )
    assert {(job.params["sizes"][0], job.ranks) for job in jobs} == {
        (64, 1),
        (64, 2),
        (128, 1),
        (128, 2),
    }
    huge = {"sizes": list(range(1, 10**4)), "budget_s": list(range(1, 10**4))}
    with pytest.raises(RigError, match=f"the limit is {MAX_JOBS:,}"):
        make_study(load_settings([], {"experiments": {"precision": {"sweep": huge}}}), folder.path)


@pytest.mark.slow
def test_a_swept_value_never_becomes_shell_syntax_or_a_path(folder):
    folder.write("mine.py", "def run(ctx, text: str = ''):\n    ctx.finding(text)\n")
    text = "../$(touch hit) `touch hit`; {x}'"
    folder.config(
        f'experiments: {{a: {{uses: mine.py, sweep: {{text: ["{text}"]}}}}}}',
        BASE + 'results: "$(touch hit) {r}"\n',
    ).run("a")
    (file,) = folder.path.glob("*/a/*/record.json")
    assert text in file.read_text()
    assert not list(folder.path.rglob("hit"))


@pytest.mark.parametrize(
    ("entry", "preset", "said"),
    [
        ("{}", "auto", "2, 4, 8 on cuda (full)"),
        ("{ranks: 2}", "auto", "2 on cuda (full)"),
        ("{}", "quick", "2 on cuda (quick)"),
    ],
)
def test_full_takes_every_gpu_unless_the_entry_names_its_ranks(folder, entry, preset, said):
    study = folder.config(f"experiments: {{data_parallel: {entry}}}", f"preset: {preset}\n").study()
    assert doctor._describe_ranks(study, study.jobs[0], {"device": "cuda", "count": 8}, 64) == said


def test_a_mesh_sets_the_ranks_and_check_args_are_typed_like_model_args(folder):
    entry = "{mesh: {dp: 2, cp: '4'}, model_args: {layers: 80}, check_args: {layers: '2'}}"
    _, (job,) = jobs_of(folder, f"experiments: {{context_parallel: {entry}}}")
    assert (job.ranks, job.every_gpu, job.params["check_args"]) == (8, False, {"layers": 2})
    assert job.named.models["llama"]["args"] == {"layers": 80}


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ("mesh: {dp: 2, ep: 2}, ranks: 6", "needs 4 ranks, and there are 6"),
        ("mesh: {dp: 4}", "needs an `ep` of 2 or more"),
        ("mesh: {pp: 2}", "pp"),
        ("check_args: {layer: 2}", r"check_args.layer: .*'layers'"),
        ("check_args: {layers: 0}", r"check_args.layers"),
    ],
)
def test_a_wrong_mesh_or_check_arg_is_refused(folder, entry, said):
    with pytest.raises(RigError, match=said):
        jobs_of(folder, f"experiments: {{expert_parallel: {{{entry}}}}}")
