"""The newest official release, and its best flags, which are searched for once and then kept."""

from dataclasses import dataclass, replace

from llama_suffix.core import console, fingerprints
from llama_suffix.core.errors import Failure
from llama_suffix.llama.flags import Flags, is_speculative
from llama_suffix.measure import stock_flags
from llama_suffix.measure.definitions import BenchDefinition, TuneDefinition
from llama_suffix.measure.runner import Arm, Runner
from llama_suffix.measure.runs import all_runs
from llama_suffix.measure.tested_servers import TestedServer, released, stock_server
from llama_suffix.measure.tune import search_launches, search_stock
from llama_suffix.measure.workloads import Workload
from llama_suffix.toolchain.profile import load_profile
from llama_suffix.upstream import releases
from llama_suffix.upstream.targets import tag_number


@dataclass(frozen=True)
class Official:
    server: TestedServer | None
    newest: str | None  # upstream's newest release, if that could be learnt
    remark: str = ""  # why the server is not that one

    @classmethod
    def find(cls, runner: Runner, launches: int) -> "Official":
        """Failing the newest, a release at hand that is as new as the pin, and failing that the pin, unpatched."""
        project, pin, newest = runner.project, runner.project.pin, None
        profile, tag = runner.binary.profile or load_profile(project).name, _release_in_use(runner, launches)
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


def _release_in_use(runner: Runner, launches: int) -> str | None:
    """Upstream releases several times a day, and a run that goes on must keep its server."""
    run = next((run for run in all_runs(runner.project) if run.release and run.is_of(runner.setup)), None)
    if not run or not run.release or runner.request.fresh:
        return None
    if run.search:
        return run.release if tag_number(run.release) >= runner.project.pin.number else None
    is_open = not run.finished or run.last_round() < launches
    return run.release if is_open and run.subject.binary == runner.binary.fingerprint else None


def short_search(definition: BenchDefinition, workloads: list[Workload]) -> tuple[TuneDefinition, list[Workload]]:
    """With fewer requests, and no long filler. The benchmark measures its winner again on all of them."""
    search, brief = definition.stock, [each for each in workloads if not each.fill_to] or workloads
    brief = [replace(each, turns=each.turns[:: -(-len(each.turns) // search.turns)]) for each in brief]
    return TuneDefinition(stock=search, rounds=search.rounds, launches=2), brief


class BestFlags:
    """Those of one server for the runner's model, other flags and traffic."""

    def __init__(self, runner: Runner, definition: BenchDefinition, server: TestedServer) -> None:
        self._runner, self._server, setup = runner, server, runner.setup
        self._definition, self._workloads = short_search(definition, runner.workloads)
        # What the search sets is left out, so that promoting its result does not start another.
        fixed = setup.flags.with_stock_drafting(Flags()).only(is_speculative).identity()
        served = setup.facts.fingerprint, setup.identities()[0], fixed, setup.sampling({}), self._workloads
        self._key = fingerprints.of_values(server.fingerprint, served, definition.stock.model_dump())
        self._searches = [run for run in all_runs(runner.project, "tune") if run.is_of(setup)]
        self._kept = stock_flags.first_found(run for run in self._searches if run.search == self._key)

    @property
    def seconds(self) -> float:
        launches = 0 if self._kept else search_launches(self._definition, self._runner.setup)
        return self._runner.for_tuning(self._server, self._workloads).seconds_for(launches)

    def find(self) -> Flags:
        """The runner must have the cards. An earlier winner is tried too, so that a full `tune` is not lost."""
        server, found = self._server, self._kept
        if not found:
            console.note(f"Searching for the best flags of {server.description}. They are kept for later runs.")
            runner, earlier = self._runner.for_tuning(server, self._workloads), stock_flags.first_found(self._searches)
            like = Arm("", server, Flags(), is_checked=False)
            result = search_stock(runner, self._definition, like, earlier, search=self._key, release=server.release)
            found = Flags.parse(result.stock_flags or [])
        return stock_flags.applied(found, self._runner.setup, server.known_flags)
