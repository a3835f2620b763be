"""gate, bench and tune, and the commands that read their runs."""

from pathlib import Path

from invoke.context import Context
from invoke.exceptions import Exit

from llama_suffix.tasks.command import command

# 1 is "could not run", as for every command and for a mistyped option.
GATE_EXIT_CODES = {"pass": 0, "inconclusive": 2, "fail": 3}

_JSON = {"json": "Print JSON alone."}
_SHARED = _JSON | {
    "candidate": "The server under test, or its folder (default: the staged build).",
    "model": "A GGUF file (default: the set-up's, else the tiny MTP model).",
    "flags": 'Server flags, on top of the set-up\'s: --flags="-c 8192 -t 4".',
    "from-swap": "Take model, flags and environment from this llama-swap entry.",
    "setup": "Take them from this file, or from ci/setups by name.",
    "definition": "A definition to use in place of the one in ci/.",
    "workloads": "Names from ci/workloads or .toml files, with commas between.",
    "max-tokens": "The longest reply, for every workload.",
    "yes": "Consent to unloading llama-swap's models for the run.",
    "fresh": "Start a new run, even if one could go on.",
}
_OWN_TRAFFIC = {
    "conversations": "Your own chat log (JSONL), in place of the default workloads. Can be repeated.",
    "turns": "How many requests to take from each log.",
}


@command(
    help=_SHARED
    | {
        "baseline": "Stock llama-server, its folder or its archive (default: see docs/gate.md).",
        "launches": "The most launches a side; more than an inconclusive run had continues it.",
        "margin": "How much slower the candidate may decode, such as 0.03.",
    },
)
def gate(
    c: Context,
    baseline: str | None = None,
    candidate: str | None = None,
    model: str | None = None,
    flags: str | None = None,
    from_swap: str | None = None,
    setup: str | None = None,
    definition: str | None = None,
    workloads: str | None = None,
    max_tokens: str | None = None,
    launches: str | None = None,
    margin: str | None = None,
    yes: bool = False,
    fresh: bool = False,
    json: bool = False,
) -> None:
    """Check that the staged build is as fast as stock. Exits 0 pass, 1 could not run, 2 inconclusive, 3 fail."""
    from llama_suffix import console
    from llama_suffix.measure import gate as step
    from llama_suffix.measure.definitions import Request
    from llama_suffix.measure.publish import show
    from llama_suffix.measure.settings import MAX_LAUNCHES
    from llama_suffix.measure.setups import SetupChoice
    from llama_suffix.project import Project

    choice = SetupChoice(setup, from_swap, model, flags)
    request = Request(choice, candidate, definition, workloads, (), launches, max_tokens, yes, fresh)
    result = step.gate(Project.find(), request, baseline, margin)
    show(result, as_json=json)
    if result.more_launches:
        total = result.launches + result.more_launches
        go_on = f", or add --launches {total} to go on with this run" * (total <= MAX_LAUNCHES)
        console.note(f"next: Run it again when the machine is quieter{go_on}.")
    if code := GATE_EXIT_CODES[result.verdict]:
        raise Exit(code=code)


@command(
    iterable=["arm", "conversations"],
    help=_SHARED
    | _OWN_TRAFFIC
    | {
        "arm": 'An arm of ci/bench.toml by name, or a new one as "NAME=FLAGS". Can be repeated.',
        "launches": "Launches of each arm.",
        "skip-gate": "Run without a passing gate; the report says so.",
    },
)
def bench(
    c: Context,
    arm: list[str] | None = None,
    conversations: list[str] | None = None,
    turns: str | None = None,
    candidate: str | None = None,
    model: str | None = None,
    flags: str | None = None,
    from_swap: str | None = None,
    setup: str | None = None,
    definition: str | None = None,
    workloads: str | None = None,
    max_tokens: str | None = None,
    launches: str | None = None,
    skip_gate: bool = False,
    yes: bool = False,
    fresh: bool = False,
    json: bool = False,
) -> None:
    """Compare no drafter, MTP, ngram-mod and suffix, or any sets of flags, on one binary."""
    from llama_suffix.measure import bench as step
    from llama_suffix.measure.definitions import Request
    from llama_suffix.measure.publish import show
    from llama_suffix.measure.setups import SetupChoice
    from llama_suffix.project import Project

    choice, logs = SetupChoice(setup, from_swap, model, flags), tuple(map(Path, conversations or []))
    request = Request(choice, candidate, definition, workloads, logs, launches, max_tokens, yes, fresh)
    show(step.bench(Project.find(), request, arm or [], turns=turns, skip_gate=skip_gate), as_json=json)


@command(
    iterable=["sweep", "conversations"],
    help=_SHARED
    | _OWN_TRAFFIC
    | {
        "sweep": 'mtp, suffix or kv from ci/tune.toml, or --sweep="--FLAG=A,B,C". Several make a grid.',
        "launches": "Launches a side that confirm the winner.",
    },
)
def tune(
    c: Context,
    sweep: list[str] | None = None,
    conversations: list[str] | None = None,
    turns: str | None = None,
    candidate: str | None = None,
    model: str | None = None,
    flags: str | None = None,
    from_swap: str | None = None,
    setup: str | None = None,
    definition: str | None = None,
    workloads: str | None = None,
    max_tokens: str | None = None,
    launches: str | None = None,
    yes: bool = False,
    fresh: bool = False,
    json: bool = False,
) -> None:
    """Sweep server flags, and print the fastest if fresh launches confirm them."""
    from llama_suffix import console
    from llama_suffix.measure import tune as step
    from llama_suffix.measure.definitions import Request
    from llama_suffix.measure.publish import show
    from llama_suffix.measure.setups import SetupChoice
    from llama_suffix.project import Project

    choice, logs = SetupChoice(setup, from_swap, model, flags), tuple(map(Path, conversations or []))
    request = Request(choice, candidate, definition, workloads, logs, launches, max_tokens, yes, fresh)
    result = step.tune(Project.find(), request, sweep or [], turns=turns)
    show(result, as_json=json)
    if result.improved and not json:
        console.out.print(f"All flags: {result.flags}")


@command(help=_JSON)
def runs(c: Context, json: bool = False) -> None:
    """List the saved runs of gate, bench and tune."""
    from llama_suffix import console
    from llama_suffix.measure.publish import print_table
    from llama_suffix.measure.records import all_runs, state_of
    from llama_suffix.project import Project

    listed = [
        {
            "run": run.name,
            "started": f"{run.header.started:%Y-%m-%d %H:%M} UTC",
            "state": state_of(run),
            "model": run.header.facts.get("Model", ""),
            "folder": str(run.folder),
        }
        for run in all_runs(Project.find())
    ]
    if json:
        console.emit_json({"runs": listed})
    elif listed:
        print_table("Runs", ["Run", "Started", "State", "Model"], [list(each.values())[:-1] for each in listed])
    else:
        console.out.print("There are no runs yet. Start with `invoke gate`.")


@command(help=_JSON | {"run": "A run's number, name or folder, or gate, bench or tune for the newest."})
def report(c: Context, run: str, json: bool = False) -> None:
    """Show a saved run again."""
    from llama_suffix.measure.publish import saved_result, show
    from llama_suffix.measure.records import find_run
    from llama_suffix.project import Project

    show(saved_result(find_run(Project.find(), run)), as_json=json)


@command(help=_JSON | {"before": "A run's number, name or folder.", "after": "Another."})
def compare(c: Context, before: str, after: str, json: bool = False) -> None:
    """Compare two saved runs."""
    from llama_suffix.measure import compare as step
    from llama_suffix.measure.publish import show, write_reports
    from llama_suffix.measure.records import find_run, runs_folder
    from llama_suffix.project import Project

    project = Project.find()
    result = step.compare(find_run(project, before), find_run(project, after))
    write_reports(project, runs_folder(project) / "comparisons" / f"{result.before}-to-{result.after}", result)
    show(result, as_json=json)
