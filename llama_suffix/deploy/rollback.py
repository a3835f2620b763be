"""Undoes the last promotion."""

from datetime import UTC, datetime

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.deploy.checks import check_reply
from llama_suffix.deploy.entry_command import Outcome
from llama_suffix.swap.config import SwapConfig, parse
from llama_suffix.swap.config_editor import ConfigFile
from llama_suffix.swap.control import Evicted
from llama_suffix.swap.promotions import Promotion, all_promotions
from llama_suffix.swap.reservation import Reservation, reserved, restore_after_kill


def rollback(project: Project, *, now: bool = False, yes: bool = False) -> Outcome:
    try:
        restore_after_kill(project)
    except Failure as failure:  # the promoted server may be what cannot be loaded
        console.warn(failure.cause)
    config = SwapConfig.of(project)
    promotion = _last(project, config)
    result = Outcome(promotion.id, "rolled back", record=promotion.file)
    if not promotion.is_in_effect(config):  # a killed rollback has done all but say so
        promotion.update(rolled_back=datetime.now(UTC))
        return result
    file = _with_old_entry(config, promotion, yes=yes)
    plan = f"This puts back the entry {promotion.id!r} from before promotion {promotion.folder.name}."
    with reserved(project, plan, yes=True, stops_all=True, is_urgent=True, waits=not now) as reservation:
        promotion.update(rollback_started=datetime.now(UTC))
        result.backups, result.reloaded = reservation.change_config([file])
        if result.reloaded:
            _check_old_entry(reservation, promotion)
        reservation.keep()
        promotion.update(rolled_back=datetime.now(UTC))
        console.note("The old entry is back in the config.")
    return result


def _check_old_entry(reservation: Reservation, promotion: Promotion) -> None:
    """Only a fault of the old server itself keeps the promoted one. Traffic that takes its place is none."""
    id, control, beside_it = promotion.id, reservation.control, None
    try:
        reservation.load(id)
        beside_it = set(control.settled())
        check_reply(control, id, None)
    except Failure as failure:
        running = set(control.settled())
        if not isinstance(failure, Evicted) and (beside_it is None or id in running or running <= beside_it):
            raise Failure(
                f"The old entry does not work any more, so the promoted one stays. {failure.cause}",
                f"Check the binary and the model that {promotion.config_before} names.",
            ) from None
        console.warn(f"{id!r} started, but requests for another model came before its reply could be checked.")


def _last(project: Project, config: SwapConfig) -> Promotion:
    promotions = all_promotions(project, config)
    newest = next((each for each in promotions if each.may_serve), None)
    for each in promotions:
        if each.is_in_effect(config) or (each is newest and _was_put_back(each, config)):
            return each
    raise Failure(
        "No entry of the llama-swap config runs a promoted build, so there is nothing to roll back.",
        f"The records of earlier promotions are in {project.workspace.promotions}." if promotions else "",
    )


def _was_put_back(promotion: Promotion, config: SwapConfig) -> bool:
    path = config.file_with("models", promotion.id)
    if not promotion.rollback_started or not path:
        return False
    id, fields = promotion.id, promotion.fields
    return ConfigFile.read(path).seal_of(id, fields) == promotion.old_config().seal_of(id, fields)


def _with_old_entry(config: SwapConfig, promotion: Promotion, *, yes: bool) -> ConfigFile:
    path = config.file_with("models", promotion.id) or promotion.config
    file = ConfigFile.read(path)
    if file.seal_of(promotion.id, promotion.fields) != promotion.fields_sha256:
        edited = f"The {' or '.join(promotion.fields)} of {promotion.id!r} was edited after the promotion."
        if not yes and not console.confirmed(f"{edited} Undo that too?"):
            raise Failure(f"{edited} A rollback would undo that too.", "Run it again with --yes. A backup is kept.")
    file.require_writable()
    file.take_fields(promotion.id, promotion.fields, promotion.old_config())
    SwapConfig(config.documents | {path: parse(file.text, path)}).entry(promotion.id)  # its macros may be gone
    return file
