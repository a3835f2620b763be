"""The newest official release, and its best flags, which are searched for once and then kept."""

from dataclasses import dataclass, replace

from llama_suffix.core import console, fingerprints
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.llama.flags import Flags, is_speculative
from llama_suffix.measure import stock_flags
from llama_suffix.measure.definitions import BenchDefinition, TuneDefinition
from llama_suffix.measure.duration import launch_seconds
from llama_suffix.measure.runner import Arm, Runner
from llama_suffix.measure.runs import all_runs
from llama_suffix.measure.tested_servers import TestedServer, released, stock_server
from llama_suffix.measure.tune import search_launches, search_stock
from llama_suffix.measure.workloads import Workload
from llama_suffix.setups import Setup
from llama_suffix.toolchain.profile import load_profile
from llama_suffix.upstream import releases
from llama_suffix.upstream.targets import tag_number


@dataclass(frozen=True)
class Official:
    server: TestedServer | None
    newest: str | None  # upstream's newest release, if that could be learnt
    remark: str = ""  # why the server is not that one

    @classmethod
    def find(cls, runner: Runner) -> "Official":
        """Failing the newest, a release at hand that is as new as the pin, and failing that the pin, unpatched."""
        project, pin, newest = runner.project, runner.project.pin, None
        profile, tag = runner.binary.profile or load_profile(project).name, _release_in_use(runner)
        try:
            if not project.config.gate.download or not releases.asset_name(pin.name, profile):
                raise Failure(f"Downloads are off, or upstream releases no server for the profile {profile}.")
            newest = releases.newest(profile)
            server = released(tag or newest, releases.asset_name(tag or newest, profile) or "")
            came_later = f"The newest release is {newest}, which came out after this run began."
            return cls(server, newest, came_later * (server.pin != newest))
        except Failure as failure:
            remark = f"The newest official release was not to be had, and may be faster. {failure.cause}"
        console.warn(remark)
        kept = [each for each in releases.in_cache(profile) if each == tag or tag_number(each) >= pin.number > 0]
        if kept and project.config.gate.download:
            tag = tag if tag and tag in kept else max(kept, key=tag_number)
            return cls(released(tag, releases.asset_name(tag, profile) or ""), newest, remark * (tag != newest))
        return cls(stock_server(project, pin, runner.binary) if runner.binary.profile else None, newest, remark)


def _release_in_use(runner: Runner) -> str | None:
    """Upstream releases several times a day, and a run that goes on must keep its server."""
    if not (run := runner.open_run) or not run.release:
        return None
    return None if run.search and tag_number(run.release) < runner.project.pin.number else run.release


class BestFlags:
    """The search for those of a release, with the set-up's model and other flags, on that kind of traffic."""

    def __init__(self, project: Project, setup: Setup, definition: BenchDefinition, workloads: list[Workload]) -> None:
        search, self._project, self._setup = definition.stock, project, setup
        self._definition = TuneDefinition(stock=search, rounds=search.rounds, launches=2)
        # Fewer requests, and no long filler. The benchmark measures the winner again on all of them.
        brief = [each for each in workloads if not each.fill_to] or workloads
        self._workloads = [replace(each, turns=each.turns[:: -(-len(each.turns) // search.turns)]) for each in brief]
        # Neither promoting the result nor a log that grows should start another search.
        fixed = setup.flags.with_stock_drafting(Flags()).only(is_speculative).identity()
        self._key = fingerprints.of_values(fixed, setup.sampling({}), [each.name for each in brief], dict(search))
        self._tunings = [run for run in all_runs(project, "tune") if run.is_of(setup)]

    def _found(self, server: TestedServer | None = None) -> Flags | None:
        """For that server, or else for any."""
        alike = (run for run in self._tunings if run.search == self._key)
        return stock_flags.first_found(run for run in alike if not server or run.subject.binary == server.fingerprint)

    def seconds(self, server: TestedServer | None = None) -> float:
        if server and self._found(server):
            return 0
        launches = search_launches(self._definition, self._setup, self._found())
        return launches * launch_seconds(self._project, self._setup, self._workloads)

    def find(self, runner: Runner, server: TestedServer) -> Flags:
        """The runner must have the cards. The entry's own flags are tried too, and the winner of a full `tune`."""
        if not (found := self._found(server)):
            console.note(f"Searching for the best flags of {server.description}. They are kept for later runs.")
            tuned = stock_flags.first_found(run for run in self._tunings if not run.search)
            also = [stock_flags.drafter_settings(self._setup.flags.as_stock()), *filter(None, [tuned])]
            runner, like = runner.for_tuning(server, self._workloads), Arm("", server, Flags(), is_checked=False)
            result = search_stock(
                runner, self._definition, like, self._found(), also, search=self._key, release=server.release
            )
            found = Flags.parse(result.stock_flags or [])
        return stock_flags.applied(found, self._setup, server.known_flags)
