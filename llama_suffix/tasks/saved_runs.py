"""runs, report and compare, which read the saved runs."""

from invoke.context import Context

from llama_suffix.core import console
from llama_suffix.core.invocation import PROGRAM
from llama_suffix.tasks.arguments import JSON, REQUIRED, find_project, flag
from llama_suffix.tasks.command import command


@command(allows_dry=True)
def runs(_: Context, json: bool = JSON) -> None:
    """List the saved runs of gate, bench and tune."""
    from llama_suffix.measure.records.runs import all_runs, state_of
    from llama_suffix.measure.reports.output import print_table

    listed = [
        {
            "run": run.name,
            "started": f"{run.header.started:%Y-%m-%d %H:%M} UTC",
            "state": state_of(run),
            "model": run.header.facts.get("Model", ""),
            "folder": str(run.folder),
        }
        for run in all_runs(find_project(read_only=True))
    ]
    if json:
        console.emit_json({"runs": listed})
    elif listed:
        print_table("Runs", ["Run", "Started", "State", "Model"], [list(each.values())[:-1] for each in listed])
    else:
        console.out.print(f"There are no runs yet. Start with `{PROGRAM} gate`.")


@command(allows_dry=True)
def report(
    _: Context,
    run: str = flag("A run's number, name or folder, or gate, bench or tune for the newest.", REQUIRED),
    json: bool = JSON,
) -> None:
    """Show a saved run again."""
    from llama_suffix.measure.records.runs import find_run
    from llama_suffix.measure.reports.output import saved_result, show

    show(saved_result(find_run(find_project(read_only=True), run)), as_json=json)


@command()
def compare(
    _: Context,
    before: str = flag("A run's number, name or folder.", REQUIRED),
    after: str = flag("The run to compare with it.", REQUIRED),
    json: bool = JSON,
) -> None:
    """Compare two saved runs."""
    from llama_suffix.measure.commands import compare as step
    from llama_suffix.measure.records.runs import find_run, runs_folder
    from llama_suffix.measure.reports.output import show, write_reports

    project = find_project(read_only=True)
    result = step.compare(find_run(project, before), find_run(project, after))
    write_reports(project, runs_folder(project) / "comparisons" / f"{result.before}-to-{result.after}", result)
    show(result, as_json=json)
