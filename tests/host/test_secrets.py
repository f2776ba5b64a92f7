"""A secret reaches the program that needs it, and nothing that is stored."""

import hashlib
import json
import shlex

import pytest
from studies import Folder, published, torchrig

from torchrig.core.errors import RigError
from torchrig.core.secret_values import Secrets
from torchrig.study.config import secret_formats
from torchrig.study.config.schema import Settings
from torchrig.study.inputs import job_secrets
from torchrig.study.inputs.secret_files import secrets_in
from torchrig.study.plan.fingerprint import Fingerprints
from torchrig.study.runtimes.engines import Runtime

KEY = "k3yM4d3Up9z8y7x6w5v4"
IN_COMMANDS = [
    "WANDB_API_KEY={} python train.py",
    "env AWS_SECRET_ACCESS_KEY='{}' PGPASSWORD=x python train.py",
    'python train.py --hf-token {} --hub_token="{}"',
    "python train.py --token {}",
    "python train.py --db-pass {} --lr 1",
    "python train.py logger.wandb.apiKey={} +hub.token={}",
    "python train.py --data s3://me:{}@host/bucket",
    "python train.py --data 'https://host/file?token={}&part=1'",
    "pip install git+https://{}@host/repo",
    "bash -c 'export HF_TOKEN={}; python train.py --password {}'",
    "python train.py --header 'Authorization: Bearer {}'",
    """python train.py --options '{{"api_key": "{}"}}'""",
]
NO_SECRETS = [
    "python train.py --tokens 512 --max-new-tokens 20 --tokens_per_sample=1e4 --token 7",
    "python train.py --eos_token '</s>' --pad-token '<|pad0000|>' --tokenizer gpt2-medium",
    "python train.py --sort-key length --key layer4_conv2_weight --two-pass encode",
    "TOKENIZERS_PARALLELISM=false python train.py --use_auth_token True --hf-token --lr 1",
    "python train.py --token-file tokens.txt --private-key ~/.ssh/key --placeholder_token cat-toy1",
    "python train.py --data https://me@host:8080/x --keep 3 --monkey b4n4n4s4ndw1ch3s42",
]


def entry_of(**entry):
    settings = Settings(experiments={"mine": entry})
    return settings.experiments["mine"], settings.secrets


@pytest.mark.parametrize("template", IN_COMMANDS)
def test_a_commands_secret_is_set_apart_and_put_back(template):
    command = template.format(KEY, KEY)
    entry, secrets = entry_of(commands={"token": command})
    assert KEY not in json.dumps(entry) and KEY in secrets.values()
    words = shlex.split(entry["commands"]["token"])
    assert Secrets(secrets).revealed(words) == shlex.split(command)
    assert entry_of(**entry) == (entry, {})


@pytest.mark.parametrize("value", ["it's a secret", 'a"b $c', "1234", "p@ss/w:rd"])
def test_an_awkward_password_survives(value):
    command = shlex.join(["python", "train.py", "--password", value, "--lr", "1"])
    entry, secrets = entry_of(commands={"a": command})
    assert entry["commands"]["a"] == "python train.py --password {secret:PASSWORD} --lr 1"
    assert secrets == {"PASSWORD": value}


@pytest.mark.parametrize("command", NO_SECRETS)
def test_what_only_sounds_like_a_secret_stays(command):
    assert entry_of(commands={"a": command}) == ({"commands": {"a": command}}, {})


def test_a_services_key_needs_no_name_in_a_command():
    entry, secrets = entry_of(commands={"a": f"python train.py hf_{'aB' * 17} --pw {KEY}"})
    assert entry["commands"]["a"] == "python train.py {secret:KEY} --pw {secret:PW}"
    assert len(secrets) == 2


def test_other_keys_of_the_config_lose_their_secrets_too():
    settings = Settings(
        experiments={"a": {"api_key": KEY, "sweep": {"hf_token": ["first1", "second2"]}}},
        container={"run_args": ["-e", f"HF_TOKEN={KEY}"], "packages": [f"https://u:{KEY}@h/p"]},
        names={"password": "Guesses", "token": "Tokens2go"},
    )
    public = settings.model_dump_json(exclude={"secrets"})
    assert not any(secret in public for secret in (KEY, "first1", "second2"))
    assert settings.revealed(settings.container.run_args) == ["-e", f"HF_TOKEN={KEY}"]
    assert settings.names == {"password": "Guesses", "token": "Tokens2go"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{{"secret_access_key": "{}"}}'),
        ("a.yaml", "wandb:\n  api_key: {} # mine"),
        ("a.toml", "[hub]\ntoken = '{}'"),
        (".env", "export HF_TOKEN={}\r\n"),
        (".netrc", "machine host\n  login me\n  password {}"),
        ("run.sh", "python train.py \\\n  --hf-token {}"),
        ("a.py", 'wandb.login(key="{}")'),
        ("a.py", 'os.environ["OPENAI_API_KEY"] = "{}"'),
        ("a.py", 'parser.add_argument("--hf-token", type=str, default="{}")'),
        ("a.py", 'HF_TOKEN: str = "{}"'),
        ("a.yaml", "api_key: >-\n  {}"),
        ("a.yaml", "api_keys:\n  openai: {}"),
        ("a.yaml", "env:\n- name: WANDB_API_KEY\n  value: {}"),
        ("a.json", '{{\n\t"password":\n\t\t"{}"}}'),
        ("a.py", 'OPENAI_API_KEY = (\n    "{}"\n)'),
        ("a.py", 'HF_TOKEN = os.getenv("HF_TOKEN") or "{}"'),
        ("a.py", 'os.system("export HF_TOKEN={}; ls")'),
        ("run.sh", "wandb login --relogin {}"),
        ("run.sh", "curl -s -u me:{} host"),
        ("run.sh", "wget 'https://host/file?sv=1&sig={}'"),
        ("run.sh", "export WANDB_API_KEY=${{WANDB_API_KEY:-{}}}"),
        ("hf_token.txt", "{}\n"),
        ("secrets.yaml", "wandb: {}"),
        ("a.csv", "postgres://me:{}@host/db"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_files_secret_is_found(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.format(KEY).encode(encoding))
    assert KEY in secrets_in(tmp_path / name)


@pytest.mark.parametrize("key", ["hf_" + "aB" * 17, "ghp_" + "a1" * 18, "AKIA" + "A1" * 8])
def test_a_services_key_is_found_with_no_name_in_a_large_file(tmp_path, key):
    (tmp_path / "corpus.txt").write_text("word " * 838_859 + f"{key} word")  # across two pieces
    assert key in secrets_in(tmp_path / "corpus.txt")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.py", 'api_key = os.environ["API_KEY"]\nlogin(token=args.token, password=pw2check)'),
        ("a.py", 'token = token_ids2[0]\nstate = {"key": "conv1_weight", "pad_token": "[PAD]"}'),
        ("a.py", 'def f(hf_token: str = None):\n    """hf_token: The token for the Hub."""'),
        ("a.py", 'print("HF_TOKEN:", os.environ.get("HF_TOKEN", "not set"), "Password: ", end="")'),
        ("a.py", 'f(api_key="changeme", help={"hf_token": "Token for the hub"})'),
        ("a.py", f'API_KEY = "{KEY}"  # pragma: allowlist secret'),
        ("a.yaml", "api_key: WANDB_API_KEY\nhf_token: '{{ env.KEY }}'\nprivate_key: keys/id_rsa"),
        ("input.txt", "ROMEO: I have a secret: nobody knows https://user:password@host"),
        ("vocab.json", '{"password": 20786, "secret": 3595, "api_key": 123456}'),
        ("a.yaml", "api_key: ${oc.env:KEY}\npassword: <yours>\nhf_token: null\ntokens: 512"),
        ("run.sh", 'export HF_TOKEN=$(cat ~/token)\npython a.py --api-key "$API_KEY" --dir $PWD'),
    ],
)
def test_ordinary_code_holds_none(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert not secrets_in(tmp_path / name)


def test_a_common_value_leaves_the_logs_and_falsifies_no_trace(tmp_path):
    (tmp_path / "log.txt").write_text("password: training\npin 123456, at 91234567\n")
    (tmp_path / "trace.json").write_text(trace := '{"ts": 123456, "name": "training"}')
    job_secrets.redact_artifacts(tmp_path, Secrets({"PIN": "123456"}), ran_users_code=True)
    log = (tmp_path / "log.txt").read_text()
    assert log == "password: {secret:PASSWORD}\npin {secret:PIN}, at 91234567\n"
    assert (tmp_path / "trace.json").read_text() == trace


GOSSIP = """
import gzip, json, os
from keys import OPENAI_API_KEY

def run(ctx, *, api_key: str = "", url: str = ""):
    assert api_key.endswith("1111") and url.endswith("2222@host")
    said = f"{api_key} {url} {os.environ.get('MY_SERVICE_TOKEN')} {OPENAI_API_KEY} "
    said += json.load(open("credentials.json"))["secret_access_key"]
    print(said)
    ctx.finding(said)
    (ctx.out / "notes.txt.gz").write_bytes(gzip.compress(said.encode()))
    (ctx.out / "cut off.gz").write_bytes(gzip.compress(said.encode())[:-8])
    ctx.record("answer", 4)
"""
CONFIG = """
experiments:
  mine: {uses: mine.py, api_key: MADEUP1111, url: "https://me:MADEUP2222@host"}
claims: [{name: four, experiment: mine, metric: answer, min: 4}]
"""


@pytest.fixture(scope="module")
def gossip(tmp_path_factory):
    study = Folder(tmp_path_factory.mktemp("gossip")).write("mine.py", GOSSIP).config(CONFIG)
    study.write("credentials.json", '{"secret_access_key": "MADEUP3333"}')
    study.write("keys.py", 'OPENAI_API_KEY = "MADEUP4444"')
    study.output = study.run("report", "paper", "archive", env={"MY_SERVICE_TOKEN": "MADEUP5555"})
    (study.archive,) = study.results.glob("archives/*.zip")
    return study


def test_no_secret_is_published(gossip):
    files = published(gossip)
    assert not [name for name, data in files.items() if b"MADEUP" in data]
    assert "MADEUP" not in gossip.output
    withheld = {each["name"]: each for each in json.loads(files["manifest.json"])["not_held"]}
    assert {each["reason"] for each in withheld.values()} == {"withheld"}
    for name in ("credentials.json", "keys.py"):
        plain = hashlib.sha256((gossip.path / name).read_bytes()).hexdigest().encode()
        assert withheld[name]["digest"].startswith("salted:") and f"study/{name}" not in files
        assert plain not in files["manifest.json"] + files["results/mine/record.json"]


def test_a_rerun_says_what_it_needs_and_runs_with_it(gossip, monkeypatch):
    said = torchrig("verify", gossip.archive)
    assert "API_KEY, URL_PASSWORD" in said and "credentials.json, keys.py" in said
    assert "these secrets: API_KEY" in torchrig("verify", gossip.archive, "--rerun", status=2)
    monkeypatch.setenv("API_KEY", "OTHER1111")
    monkeypatch.setenv("URL_PASSWORD", "OTHER2222")
    assert "--files" in torchrig("verify", gossip.archive, "--rerun", status=2)
    torchrig("verify", gossip.archive, "--rerun", "--files", gossip.path, torch=True)


def test_another_secret_makes_the_result_stale_and_a_missing_one_is_named(gossip):
    def study(key):
        return gossip.study(experiments={"mine": {"api_key": key}})

    for key, reason in (("MADEUP1111", None), ("other1111", "changed: the secret API_KEY")):
        assert Fingerprints(study(key), Runtime("host")).why_stale(study(key).jobs[0]) == reason
    with pytest.raises(RigError, match="these secrets: UNSET_KEY"):
        job_secrets.needed_by(unset := study("{secret:UNSET_KEY}"), unset.jobs[0])


def test_a_declared_file_with_a_secret_is_refused(gossip):
    said = gossip.run("archive", "--config", "archive={files: [credentials.json]}", status=1)
    assert "credentials.json is declared, and holds a secret" in said and "MADEUP" not in said
    assert list(gossip.results.glob("archives/*.zip")) == [gossip.archive]


@pytest.mark.parametrize(
    "key",
    [
        "AIza" + "SyA12345678-123456789012345_1234567",
        "SG." + "a1b2c3-" * 3 + "x." + "d4e5f6_" * 6 + "y",
    ],
)
def test_a_key_is_found_although_dashes_break_it_up(key):
    assert list(secret_formats.find(key))
