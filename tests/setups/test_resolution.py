import sys

from llama_suffix.measure.gate import gate
from llama_suffix.setups import SetupChoice, resolve_setup

from support.lab import lab_fixture  # noqa: F401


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
