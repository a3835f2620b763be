"""gate, bench, tune and live, and the commands that read the saved runs."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from invoke.exceptions import Exit

from llama_suffix.core import console
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.hints import again, with_same_setup
from llama_suffix.tasks.arguments import REQUIRED, find_project, flag, number
from llama_suffix.tasks.command import command, is_followed
from llama_suffix.tasks.line import begin_line, end_line, leads_to_bench

if TYPE_CHECKING:
    from llama_suffix.measure.results import AnyResult

Shown = TypeVar("Shown", bound="AnyResult")
# 1 is "could not run", as for every command and for a mistyped option.
GATE_EXIT_CODES = {"pass": 0, "inconclusive": 2, "fail": 3}
_UNSEEN = "Both groups run on this build with its memory settings, so only `bench` sees what those cost."


@dataclass(frozen=True, kw_only=True)
class MeasureFlags:
    candidate: str | None = flag("The server under test, or its folder. By default the latest stage.")
    model: str | None = flag("A GGUF file. By default the set-up's model, or else the tiny test model.")
    flags: str | None = flag('Server flags to add to the set-up\'s, as in --flags="-c 8192 -t 4".')
    from_swap: str | None = flag("Take the model, flags and environment from this llama-swap entry.")
    setup: str | None = flag("Take the model, flags and environment from this file, or from ci/setups by name.")
    definition: str | None = flag("A file to use in place of ci/gate.toml, bench.toml or tune.toml.")
    workloads: str | None = flag("Names from ci/workloads or .toml files, with commas between them.")
    max_tokens: str | None = flag("The longest reply, for every workload.")
    launches: str | None = flag("How often each server is started. Raise it to continue a run that gave no answer.")
    yes: bool = flag("Unload llama-swap's models for the run without asking.", False)
    fresh: bool = flag("Start a new run, even if an earlier one could be continued.", False)

    def measure(self, step: Callable[..., Shown], *arguments: object, **options: object) -> Shown:
        """Run the step under the lock, and show its result."""
        from llama_suffix.core.settings import Launches, MaxTokens, Turns
        from llama_suffix.measure.definitions import MeasureRequest
        from llama_suffix.measure.output import show

        given = asdict(self)
        for name, allowed in {"launches": Launches, "max_tokens": MaxTokens, "turns": Turns}.items():
            given[name] = number(f"--{name.replace('_', '-')}", given.get(name), allowed)
        given["conversations"] = list(map(Path, given.get("conversations") or []))
        given["yes"] = begin_line() or self.yes
        with find_project().locked() as project:
            result = step(project, MeasureRequest(**given), *arguments, **options)
        show(result)
        return result


@dataclass(frozen=True, kw_only=True)
class OwnTrafficFlags(MeasureFlags):
    conversations: list[str] | None = flag(
        "Your own chat log; by default measure.conversations. It can be repeated.", repeatable=True
    )
    turns: str | None = flag("How many requests to take from each log.")


@command(json=True)
def gate(
    shared: MeasureFlags,
    baseline: str | None = flag("A server, its folder or archive, a stage's name, or previous, production or pin."),
    margin: str | None = flag("How much slower than the baseline the candidate may decode, such as 0.03."),
) -> None:
    """Check that your build is as fast as a baseline. Exits 0 pass, 1 could not run, 2 inconclusive, 3 fail."""
    from llama_suffix.core.settings import Margin
    from llama_suffix.measure.gate import earlier_verdict, gate
    from llama_suffix.setups import SetupChoice

    asks_for_more = baseline or margin or shared.fresh or shared.launches or shared.definition or shared.workloads
    if in_a_line := leads_to_bench() and not asks_for_more:
        choice = SetupChoice(shared.setup, shared.from_swap, shared.model, shared.flags, shared.candidate)
        if reason := earlier_verdict(find_project(), choice):
            console.note(f"This build was gated before, and is not gated again: {reason}.")
            return
    result = shared.measure(gate, baseline, number("--margin", margin, Margin), in_a_line=in_a_line)
    if result.verdict == "inconclusive":
        if result.more_launches:
            helps = f"run {again(launches=result.launches + result.more_launches, fresh=False)}"
        else:
            helps = f"stop what else runs on this machine, and run {again(fresh=True)}"
        if is_followed("gate"):
            console.note(f"An inconclusive gate stops nothing. For a verdict, {helps}.")
            return
        measure = f"Run `{with_same_setup('bench')}`, which needs no verdict."
        console.note(f"next: {measure} For a verdict, {helps}.")
    if code := GATE_EXIT_CODES[result.verdict]:
        raise Exit(code=code)


@command(json=True)
def bench(
    shared: OwnTrafficFlags,
    arm: list[str] | None = flag(
        'official, fork, an arm of ci/bench.toml, or a new one as "NAME=[SERVER] FLAGS". It can be repeated.',
        repeatable=True,
    ),
    skip_gate: bool = flag("Run although the gate failed. The report says so.", False),
) -> None:
    """Compare production, the newest official release and the fork, or any servers and flags."""
    from llama_suffix.core.settings import MAX_LAUNCHES
    from llama_suffix.measure.bench import bench

    result = shared.measure(bench, arm or [], skip_gate=skip_gate)
    end_line()
    if (more := not result.verdict and result.answer and result.answer.more) and result.launches + more <= MAX_LAUNCHES:
        console.note(f"next: Run {again(launches=result.launches + more, fresh=False)} to go on with this run.")


@command(json=True)
def tune(
    shared: OwnTrafficFlags,
    sweep: list[str] | None = flag(
        'stock, mtp, suffix or kv, or --sweep="--FLAG=A,B,C". Several sweeps make a grid.', repeatable=True
    ),
) -> None:
    """Try values of server flags, and print the fastest if fresh launches confirm them."""
    from llama_suffix.measure.tune import tune

    result = shared.measure(tune, sweep or [])
    if result.improved:
        console.out.print(f"All flags: {result.flags}")


@command(json=True, only_reads=True)
def runs() -> None:
    """List the saved runs of gate, bench and tune."""
    from llama_suffix.measure.output import print_table
    from llama_suffix.measure.runs import UNREADABLE, run_folders

    project = find_project()
    listed = [
        {
            "run": folder.name,
            "started": f"{run.started:%Y-%m-%d %H:%M} UTC" if run else "",
            "state": run.state(project) if run else UNREADABLE,
            "model": run.facts.get("Model", "") if run else "",
            "folder": str(folder),
        }
        for folder, run in run_folders(project).items()
    ]
    if listed:
        print_table("Runs", ["Run", "Started", "State", "Model"], [list(each.values())[:-1] for each in listed])
    console.result("" if listed else f"There are no runs yet. Start with `{PROGRAM} gate`.", {"runs": listed})


@command(json=True, only_reads=True)
def report(
    run: str = flag("A run's number, name or folder, or gate, bench or tune for the newest.", REQUIRED),
) -> None:
    """Show a saved run again."""
    from llama_suffix.measure import output, results, runs

    found = runs.find_run(find_project(), run)
    output.show(results.saved_result(found, results.SAVED_AS[found.kind]))


@command(json=True)
def compare(
    before: str = flag("A run's number, name or folder.", REQUIRED),
    after: str = flag("The run to compare with it.", REQUIRED),
) -> None:
    """Compare two saved runs."""
    from llama_suffix.measure import compare, output, runs

    project = find_project()
    result = compare.compare(runs.find_run(project, before), runs.find_run(project, after))
    folder = runs.runs_folder(project) / "comparisons" / f"{result.before}-to-{result.after}"
    output.write_reports(project, folder, result)
    output.show(result)


@command(json=True, only_reads=True)
def live(
    url: str | None = flag("The server's address, as in http://127.0.0.1:8080."),
    from_swap: str | None = flag("The llama-swap entry, in place of --url. By default measure.from_swap."),
) -> None:
    """Show the gain on real traffic, from a server that runs with --spec-suffix-compare."""
    from llama_suffix.measure.live import live_at, live_from_swap
    from llama_suffix.measure.output import print_table

    if url and from_swap:
        raise Failure("--url and --from-swap both name a server.", "Give one of them.")
    if url:
        result = live_at(url)
    else:
        project = find_project()
        if not (name := from_swap or project.config.measure.from_swap):
            raise Failure("There is no server to read.", "Name it with --url or --from-swap.")
        result = live_from_swap(project, name)
    console.result(result.summary, result.model_dump())
    groups = {"suffix": result.suffix, "stock's drafting": result.stock}
    rows = [[name, *(f"{round(value or 0, 1):,}" for value in totals.values())] for name, totals in groups.items()]
    print_table("Since the comparison began", ["Group", "Requests", "Tokens", "Seconds", "Tokens/s"], rows)
    console.out.print(_UNSEEN)
    if not result.is_saved:
        console.warn("These counts end with the server. To keep them, start it with --spec-suffix-cache-file.")
