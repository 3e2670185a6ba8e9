"""Every check by name, with what is said of it, and the record of a fault that was found."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from replaycli.schema import Array

ERROR, WARNING = "error", "warning"
# `validate` lists ten, and a report marks the episodes of all these.
FIRST_ROWS = 1000
ALL_ZEROS = "of all zeros, like the unused slots of a buffer"
_UNJUDGED = "; other ends are not judged meanwhile"
_RUN_ON = "Returns, windows and n-step targets run on from one episode into the next."


class Check(NamedTuple):
    severity: str
    effect: str
    """What the fault does to training."""
    remedy: str = ""
    """What `repair` does about it."""
    symptom: tuple[str, str] | None = None
    """For a check of rows: the noun that is counted, and a template for the rest of the message."""
    done: str = ""
    """A template for `repair`'s note, where the mend needs no option of its own."""
    unproved: str = ""
    """The advice where the evidence does not prove the finding. `--mend` takes the checks that have one."""


# Findings are reported in this order.
CHECKS = {
    "format": Check(
        ERROR,
        "Loaders fail on the file, or pair values that don't belong together.",
        "rewrites it as a sound file",
        done="dropped the partition rule, which does not fit the fields",
    ),
    "checksum": Check(
        ERROR,
        "Training would use values other than those that were written.",
        "accepts the values as they are now; unless you changed them, copy the file again instead",
    ),
    "numbering": Check(
        ERROR,
        "Windows, n-step returns and episode totals join the wrong rows.",
        "numbers the rows anew",
        symptom=("row", "with an episode id or step that goes backwards"),
        done="numbered the rows anew, since ids or steps went backwards in {rows}",
    ),
    "non_finite": Check(
        ERROR,
        "One such row in a batch makes the loss, and then every weight, NaN.",
        "drops the rows",
        symptom=("row", "with NaN or infinity, in {fields}"),
        done="dealt with {rows} holding NaN or infinity: dropped, unless only a needless next observation was hit",
    ),
    "unlabelled_codes": Check(
        ERROR, "Looking up the text fails, or for a negative code gives another label. So does an embedding."
    ),
    "lengths": Check(ERROR, "Masks made from the lengths take padding for values, or hide real ones."),
    "parts": Check(
        WARNING, "A learner that reads the parts is trained for another task than one that reads the whole."
    ),
    "non_finite_extras": Check(
        WARNING,
        "A loss that reads the field becomes NaN.",
        unproved="if the rows are of no use, repair drops them with --mend non_finite_extras",
    ),
    "interleaved": Check(WARNING, "Windows and copied next observations mix environments, and ends can't be judged."),
    "inverted_flag": Check(
        WARNING,
        "Values bootstrap only at the true ends, so the agent learns one-step rewards alone.",
        "inverts the flag",
        symptom=("row", "with {inverted} set, as if the flag were inverted: not done"),
        done="inverted {inverted}",
        unproved=f"if the flag means 'not done', repair inverts it with --mend inverted_flag{_UNJUDGED}",
    ),
    "padding": Check(
        WARNING,
        "Batches fill with a transition that never happened, and statistics shrink.",
        "drops the rows",
        symptom=("row", ALL_ZEROS),
        done="dropped {rows} of all zeros",
    ),
    "reset_rows": Check(
        WARNING,
        "Each is a transition that never happened, from one episode's final state to the next one's first.",
        "drops the rows",
        symptom=("row", "after an end, in which the environment seems only to reset"),
        done="dropped {rows} in which the environment only reset",
        unproved="if a vector environment only reset there, repair drops them with --mend reset_rows; if the flags "
        f"are a row early, --mend shifted_flags moves them{_UNJUDGED}",
    ),
    "shifted_flags": Check(
        WARNING,
        "The wrong step is taken for the end, and the true end bootstraps, perhaps from another episode.",
        "moves the flags onto the resets",
        symptom=("flag", "{side} the reset"),
        done="moved the flags of {rows} onto the resets",
        unproved=f"if the flags are out of place, repair moves them with --mend shifted_flags{_UNJUDGED}",
    ),
    "terminal_runs": Check(
        WARNING,
        "Each counts as an episode of one step, which skews returns and lengths.",
        "keeps only the last terminal of each run",
        symptom=("terminal", "in a run, with another terminal next and no reset between them"),
        done="cleared the terminal of {rows}, keeping the last of each run",
        unproved="nothing, if the flag marks each step at a goal; repair ends each episode at its first terminal "
        "with --drop-one-step, or keeps only the last with --mend terminal_runs",
    ),
    "false_timeouts": Check(
        WARNING,
        "One episode counts as two, which skews returns and cuts windows short.",
        "clears them, and joins the pieces",
        symptom=("timeout", "in the middle of an episode, where the states go straight on"),
        done="cleared the timeout of {rows} where the states go on",
        unproved="if no reset took place, repair joins the pieces with --mend false_timeouts",
    ),
    "jumps": Check(
        WARNING,
        _RUN_ON,
        "ends the episodes there",
        symptom=("jump", "in state with no flag{cause}"),
        done="ended the episode in {rows} where the state jumps",
        unproved="if they are resets, repair ends the episodes there with --mend jumps",
    ),
    "borrowed_next": Check(
        WARNING,
        "Timeouts bootstrap from an unrelated state, and a model of the dynamics learns to teleport.",
        "marks those next observations as unknown",
        symptom=("end", "whose next observation is the following episode's first"),
        done="marked the next observation of {rows} as unknown, since it was the following episode's",
        unproved="if they are resets, repair marks them as unknown with --mend borrowed_next",
    ),
    "inner_flags": Check(
        WARNING,
        "Returns and windows run on past the end.",
        "starts a new episode after each",
        symptom=("flagged end", "after which the episode id stays the same"),
        done="started a new episode after {rows} with a flag",
        unproved="if they are true ends, repair starts new episodes with --mend inner_flags",
    ),
    "time_limit": Check(
        WARNING,
        "Values are cut to zero at states that are not final, and so come out too low.",
        "turns them into timeouts",
    ),
    "hidden_resets": Check(WARNING, _RUN_ON, "cuts them at that length"),
    "duplicate_episodes": Check(
        WARNING, "They are drawn more often than the rest, and can leak across a split.", "keeps the first of each"
    ),
    "one_step_episodes": Check(WARNING, "They drag the mean return and length down, and hold no window."),
    "enormous_episodes": Check(WARNING, "Their returns dwarf the rest, which spoils reward scaling and returns-to-go."),
    "undrawn_rewards": Check(WARNING, "No sampler draws these rows, so the agent never sees these rewards."),
}


@dataclass(frozen=True)
class RowCount:
    """A count of rows, with the numbers of only the first ones."""

    count: int = 0
    rows: tuple[int, ...] = ()

    @classmethod
    def of(cls, rows: Array) -> RowCount:
        """From ascending row numbers."""
        return cls(len(rows), tuple(rows[:FIRST_ROWS].tolist()))

    def __add__(self, other: RowCount) -> RowCount:
        return RowCount(self.count + other.count, tuple(sorted(self.rows + other.rows)[:FIRST_ROWS]))

    def __bool__(self) -> bool:
        return self.count > 0


@dataclass(frozen=True)
class Finding:
    """What one check found. `flags` are those that `repair` needs to mend it, and None if it can't."""

    check: str
    found: RowCount
    message: str
    flags: tuple[str, ...] | None = ()
    advice: str = "no command can mend this; copy or make the file again"
    """What is said in place of a command. `FILE` stands for the input."""
    mismatches: Mapping[Path, list[str]] = field(default_factory=dict)
    """The fields of each file that fail their checksums."""

    @property
    def remedy(self) -> str:
        return self.advice if self.flags is None else CHECKS[self.check].remedy
