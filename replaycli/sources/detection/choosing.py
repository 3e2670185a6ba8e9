"""Picks the one buffer in a file and the one reading of it, or refuses."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from replaycli.errors import InputError, LayoutError
from replaycli.reporting import listed
from replaycli.sources.detection import priors
from replaycli.sources.detection.audit import audit
from replaycli.sources.detection.candidates import Reading
from replaycli.sources.detection.ordering import put_in_order
from replaycli.sources.detection.refusals import MOST_COMMANDS, RefusalError, difference, several_buffers, undecided
from replaycli.sources.detection.search import Candidate, candidates_in, readings_of, selected
from replaycli.sources.facts import called, with_command
from replaycli.sources.layout import UnfitError
from replaycli.sources.layout_file import value_text
from replaycli.sources.source import ReadOptions
from replaycli.sources.steps import Steps
from replaycli.sources.tables.building import Place
from replaycli.sources.values import SEQUENCES, children, describe, length_of, outline, path_text, plain

# Lists that hold the steps of an unfinished episode or n-step return, beside the buffer proper.
SCRATCH_WORDS = re.compile(r"n_?step|te?mp|cache|current|pending|local|ongoing")


def choose_reading(root: Any, options: ReadOptions) -> tuple[Reading, Steps]:
    start = selected(root, options.pins.get("select", ""))
    candidates = candidates_in(start, options)
    read, failed = {}, []
    for candidate in candidates:
        path = path_text(candidate.place.where)
        needs_select = start.where or len(candidates) > 1
        command = (*options.command, *(("--select", path) if needs_select and path else ()))
        try:
            read[candidate.place.where] = _winner(readings_of(candidate, options), replace(options, command=command))
        except InputError as error:
            if isinstance(error, UnfitError) and not options.converting:
                error.args = (with_command(str(error), command, error.advice),)
            failed.append((candidate, error))
    proper = [where for where in read if not SCRATCH_WORDS.search(path_text(where[len(start.where) :]).lower())]
    if len(places := proper if proper or failed else list(read)) > 1:
        raise several_buffers({path_text(where): read[where][0] for where in places}, options)
    if not places:
        raise _nothing_found(start, failed, () if options.converting else options.command)
    reading, steps = read[places[0]]
    others = [one.place.where for one in candidates if one.place.where != places[0] and not one.is_bare_array]
    if others:
        undecided_places = [one.place.where for one, error in failed if isinstance(error, RefusalError)]
        other = next((path_text(where) for where in (*read, *undecided_places) if where in others), None)
        paths = list(map(path_text, others))
        reading = reading.noting("other_places", path=path_text(places[0]), others=paths, other=other)
    return reading, steps


def _winner(readings: list[Reading], options: ReadOptions) -> tuple[Reading, Steps]:
    """The best reading, if it leads clearly and passes the audit."""
    best, *others = readings
    pinned = {*options.pins, *(["columns"] if options.map else [])}

    def completed(reading: Reading) -> tuple[Reading, Steps]:
        return put_in_order(reading, options, {*pinned, *reading.table.proposed})

    def refusal(doubt: str, first: Reading | None = None) -> LayoutError:
        offered = [first] if first else []
        for reading in [best, *others]:
            try:
                if len(offered) < MOST_COMMANDS and reading.score > best.score - priors.CHAIN:
                    offered.append(completed(reading)[0])
            except InputError:
                # Each command must run. But if the best can't, that is the thing to say.
                if reading is best:
                    raise
        return undecided(doubt, offered, readings, options)

    if not best.supported:
        has_states = not best.reasons[best.layout.label_of("observations") or ""].guessed
        raise refusal(f"nothing shows which slot holds the {'actions' if has_states else 'observations'}")
    rivals = [one for one in others if one.supported or one.table is best.table]
    if close := [one for one in rivals if one.score > best.score - priors.LEAD]:
        raise refusal(difference(best, close[0]))
    if any(one.layout.axes != best.layout.axes and one.evidence > best.evidence - priors.LEAD for one in rivals):
        best = best.having(guess=True, axes=best.layout.axes).noting("custom_axes", axes=best.layout.axes)
    reading, steps = completed(best)
    doubts = audit(reading, steps, pinned)
    if refused := next((doubt for doubt in doubts if doubt.refuses), None):
        raise refusal(refused.fact.statement, refused.better)
    guesses = [f"{called(label)} as {role}" for label, role in reading.layout.columns if reading.reasons[label].guessed]
    guesses += [f"{key} = {value_text(reading.layout, key)}" for key in sorted(reading.guesses)]
    if guesses and options.no_guess:
        raise refusal(f"only custom speaks for {listed(guesses)}, and --no-guess is set")
    return replace(reading, facts=(*reading.facts, *(doubt.fact for doubt in doubts))), steps


def _nothing_found(start: Place, failed: list[tuple[Candidate, InputError]], command: tuple[str, ...]) -> InputError:
    node = plain(start.value)
    if failed and (not failed[0][0].is_bare_array or len(children(node)) < 2 or failed[0][0].place is start):
        candidate, error = max(failed, key=lambda failure: length_of(plain(failure[0].place.value)) or 0)
        tree = f"\nIf the buffer is elsewhere, pick it with --select PATH. The file holds:\n{outline(start.value)}"
        tree = with_command(tree, command, ("--select", "PATH"))
        if candidate.place is not start:
            error.args = (f"{path_text(candidate.place.where)}: {error}{tree if len(failed) > 1 else ''}",)
        return error
    if isinstance(node, SEQUENCES) and all(item is None for item in node):
        return InputError(f"the buffer is empty: it is {describe(start.value)}{', all None' if node else ''}")
    message = (
        f"this is not a replay buffer that replaycli recognises: no rows, columns or episodes of states and actions "
        f"were found in\n{outline(start.value)}\nIf they are there, point to them with --select PATH, and name them "
        "with --map, such as --map obs=KEY,action=KEY,reward=KEY"
    )
    return LayoutError(with_command(message, command, ("--select", "PATH", "--map", "obs=KEY,action=KEY,reward=KEY")))
