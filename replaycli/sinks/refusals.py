"""What is said of the rows that a target can't hold. A way out is advised only where it will work."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from replaycli.errors import InputError
from replaycli.reporting import Reporter
from replaycli.schema import root_of
from replaycli.sinks.succession import Needs, Survey
from replaycli.store.buffer import Buffer
from replaycli.store.metadata import inputs_of

USE_NPZ = "export to npz without --map, which keeps every field as it is"


def check_succession(buffer: Buffer, found: Survey, needs: Needs, target: str, *, truncate: bool) -> None:
    """Refuse what would come out wrong."""
    counts, some = found.counts, found.some

    def refusal(fault: str, *ways: str | None) -> InputError:
        return InputError(f"{target} {fault}; {', or '.join(filter(None, [*ways, USE_NPZ]))}")

    if needs.chained and counts["unchained"]:
        # Resets break a few links. Where most are broken, ending an episode at each would leave single steps.
        few = 2 * counts["unchained"] <= counts["pairs"]
        if not (few and truncate):
            noised = _input_of(buffer, "noise", _is_unlinked)
            raise refusal(
                f"stores each state once, but in {some('unchained')} of {buffer.path} the next observation is not the "
                "following row's observation",
                noised and f"noise {noised} again with --linked",
                "pass --truncate to end an episode at each" if few else None,
            )
    if counts["dropped"] and (not truncate or counts["dropped"] == len(buffer)):
        raise refusal(
            f"can't say that a next observation is unknown, as it is in {some('dropped')} of {buffer.path}",
            "pass --truncate to leave those rows out" if counts["dropped"] < len(buffer) else None,
        )
    # A few pieces end unflagged where environments or runs meet. When most do, rows were dropped or shuffled.
    gaps = "gaps" if counts["gaps"] else "unfollowed" if counts["unfollowed"] > max(counts["flagged"], 1) else None
    if gaps and needs.consecutive and not truncate:
        whole = _input_of(buffer, "subsample", lambda options: "by" not in options) if gaps == "gaps" else None
        raise refusal(
            f"can't hold gaps, since each row is paired with the next, and {buffer.path} has {some(gaps, 'gap')}",
            "pass --truncate to end an episode at each",
            whole and f"subsample {whole} again with --by episodes",
        )


def tell_changes(
    found: Survey, needs: Needs, target: str, reporter: Reporter, *, truncate: bool, shows_ends: bool
) -> None:
    """`shows_ends` is whether the output has a place for a timeout."""
    counts, some = found.counts, found.some
    say = reporter.note if truncate else reporter.warn
    if counts["dropped"]:
        say(f"left out {some('dropped')} whose next observation is unknown")
    if counts["cut"] and shows_ends:
        say(f"made {some('cut')} a timeout: no next step follows, and {target} has no other way to say so")
    elif counts["cut"] and needs.consecutive:
        reporter.warn(f"no next step follows {some('cut')}, and no slot shows that; --map can give timeout a slot")
    if counts["unchained"] and not needs.chained:
        reporter.warn(
            f"in {some('unchained')} the next observation is not the following row's observation, which is what "
            "loaders that ignore next_observations will take"
        )
    if counts["placeholders"]:
        reporter.warn(f"a placeholder stands for the unknown next observation of {some('placeholders')}")
    if needs.closed and counts["late_starts"]:
        reporter.warn(f"{target} can't say that the start is lost, as it is of {some('late_starts', 'episode')}")
    if needs.closed and counts["inner_flags"]:
        reporter.warn(f"{target} ends an episode at every flag, so it splits one that goes on at {some('inner_flags')}")


def _input_of(buffer: Buffer, command: str, is_at_fault: Callable[[Mapping[str, Any]], bool]) -> str | None:
    """The file that the first such step of the history was run on."""
    for step in buffer.metadata.history:
        options = step.get("options")
        if step.get("command") == command and isinstance(options, dict) and is_at_fault(options):
            return next((name for name, _ in inputs_of(step)), None)
    return None


def _is_unlinked(options: Mapping[str, Any]) -> bool:
    fields = options.get("field")
    hit = {root_of(str(name)) for name in fields} if isinstance(fields, list) else {"observations"}
    return not options.get("linked") and not hit.isdisjoint({"observations", "obs"})
