import sys

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.llama.flags import DRAFT_MODEL
from llama_suffix.measure.gate import gate
from llama_suffix.setups import SetupChoice, resolve_setup

from support.lab import lab_fixture  # noqa: F401
from support.swap_configs import config_of


def test_a_gate_takes_stock_model_flags_and_environment_from_the_entry(lab):
    swap = lab.swap(server=lab.server("stock"), flags="-c 2048 --log-file prod.log --api-key hush", key="hush")
    env = "    env: [LAB_CARD=0, LD_LIBRARY_PATH=/stock]\n    cmd:"
    swap.config.write_text(swap.config.read_text().replace("    cmd:", env, 1))
    result = gate(lab.project, lab.request(lab.server("ours"), from_swap="prod", yes=True))

    assert (result.verdict, result.baseline.source) == ("pass", "llama-swap")
    ours = next(call for call in lab.calls() if call["name"] == "ours")
    assert ours["argv"][:6] == ["-m", str(lab.root / "mtp.gguf"), "-c", "2048", "--spec-type", "draft-mtp"]
    assert ours["env"]["LAB_CARD"] == "0"
    assert sys.platform == "win32" or ours["env"]["LD_LIBRARY_PATH"] == f"{lab.root / 'ours'}:/stock"
    assert swap.history == ["unload prod", "load prod"]


def test_the_lab_set_ups_are_ready_to_use(lab):
    production = resolve_setup(lab.project, SetupChoice(setup="lab-production", flags="-ub\xa0256"))
    assert (production.flags.values("--ctx-size"), production.flags.values("--ubatch-size")) == (["131072"], ["256"])
    lab.configure(measure={"setup": "lab-sandbox", "env": {"ZES_ENABLE_SYSMAN": 0}})
    env = resolve_setup(lab.project, SetupChoice()).env
    assert (env["ONEAPI_DEVICE_SELECTOR"], env["ZES_ENABLE_SYSMAN"]) == ("level_zero:0", "0")


def test_the_model_is_the_one_that_the_last_layer_names_in_any_way(lab):
    other = lab.model("other.gguf")
    (lab.root / "mine.toml").write_text('flags = "-m other.gguf"\n')
    assert resolve_setup(lab.project, SetupChoice(setup="mine.toml")).model == other
    assert resolve_setup(lab.project, SetupChoice(setup="mine.toml", model="mtp.gguf")).model.name == "mtp.gguf"


def entry_setup(lab, flags, more="", /, **choice):
    config_of(lab, f"macros: {{n: 3}}\nmodels:\n  prod:\n    cmd: llama-server {flags}\n    {more}\n")
    lab.configure(swap={"config": "config.yaml"})
    return resolve_setup(lab.project, SetupChoice(from_swap="prod", **choice))


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        ("--spec-type draft-mtp --spec-draft-n-max ${n} --draft-p-min 0.5", ""),
        ("--spec-type mtp:n_max=3,p_min=0.5", ""),
        ("--spec-type mtp --draft-max 3", "LLAMA_ARG_SPEC_DRAFT_P_MIN=0.5"),
        ("--draft-p-min 0.5", "LLAMA_ARG_SPEC_TYPE=draft-mtp, LLAMA_ARG_SPEC_DRAFT_N_MAX=3"),
    ],
)
def test_stock_keeps_its_limits_and_ours_has_none_however_they_are_written(lab, flags, env):
    setup = entry_setup(lab, f"-m mtp.gguf {flags}", f"env: [{env}]")
    stock = [("--spec-draft-n-max", "3"), ("--spec-draft-p-min", "0.5"), ("--spec-type", "draft-mtp")]
    assert (setup.flags.identity(), str(setup.our_flags)) == (stock, "--spec-type suffix,draft-mtp")
    assert not [name for name in setup.env if name.startswith("LLAMA_ARG_")]
    assert str(setup.production_flags(setup.production)).startswith(flags.replace("${n}", "3"))


def test_a_limit_that_the_user_asks_for_and_a_drafter_that_we_do_not_know_stay(lab):
    setup = entry_setup(lab, "-m mtp.gguf --spec-type nextn --spec-draft-n-max 3", flags="--spec-draft-n-max 9")
    assert str(setup.our_flags) == "--spec-draft-n-max 9 --spec-type suffix,nextn"


@pytest.mark.parametrize(
    ("flags", "drafters"),
    [
        ("-m mtp.gguf", "suffix,draft-mtp"),
        ("-m mtp.gguf --spec-type none", "suffix,draft-mtp"),
        ("-m mtp.gguf --spec-type ngram-cache", "suffix,draft-mtp"),
        ("-m plain.gguf -md mtp.gguf --spec-type ngram-cache", "suffix,draft-mtp"),
        ("-m plain.gguf --spec-type none", "suffix"),
        ("-m mtp.gguf --spec-type suffix", "suffix"),
    ],
)
def test_ours_has_the_mtp_that_stock_is_faster_without(lab, flags, drafters):
    lab.model("plain.gguf", mtp=False)
    assert entry_setup(lab, flags).our_flags.values("--spec-type") == [drafters]


def test_a_parameter_that_ends_in_a_question_mark_yields_to_the_request(lab):
    filters = "filters: {stripParams: min_p, setParams: {'temperature?': 0.7, 'min_p?': 0.1, top_k: 20}}"
    setup = entry_setup(lab, "-m mtp.gguf", filters)
    assert setup.sampling({}) == {"temperature": 0.7, "min_p": 0.1, "top_k": 20}
    assert setup.sampling({"temperature": 1, "min_p": 0, "top_k": 5}) == {"temperature": 1, "min_p": 0.1, "top_k": 20}


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("-hf org/m", "m-Q4_K_M.gguf"),
        ("-hf org/m:f16", "F16/m-F16-00001-of-00002.gguf"),
        ("-hf org/m -hff m-BF16.gguf", "m-BF16.gguf"),
        ("-hf org/m:Q2_K", None),
        ("-mu https://example.org/m.gguf", None),
    ],
)
def test_a_model_that_the_server_downloaded_is_found_or_asked_for(lab, flags, name):
    folder = lab.root / "hub/models--org--m"
    for each in ("refs", "snapshots/abc/F16"):
        (folder / each).mkdir(parents=True)
    (folder / "refs/main").write_text("abc")
    for each in ("m-Q4_K_M", "m-BF16", "mmproj-F16", "mtp-m-Q4_K_M", *(f"F16/m-F16-0000{n}-of-00002" for n in "12")):
        lab.model(f"hub/models--org--m/snapshots/abc/{each}.gguf")
    arguments = lab, f"{flags} --spec-type draft-mtp", f"env: ['LLAMA_CACHE={lab.root / 'hub'}']"
    if name:
        setup = entry_setup(*arguments)
        assert (setup.model, setup.flags.names) == (folder / "snapshots/abc" / name, ["--spec-type", DRAFT_MODEL])
    else:
        with pytest.raises(Failure, match="no local model file was found"):
            entry_setup(*arguments)
        assert entry_setup(*arguments, model="mtp.gguf").model == lab.root / "mtp.gguf"
        lab.configure(measure={"from_swap": "prod", "model": "mtp.gguf"})
        assert entry_setup(*arguments).model == lab.root / "mtp.gguf"
