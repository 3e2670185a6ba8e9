"""Searches a file for its one buffer and the best reading of it, or refuses."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from replaycli.errors import InputError, LayoutError
from replaycli.reporting import listed
from replaycli.sources import layout as layouts
from replaycli.sources.detection import priors
from replaycli.sources.detection.agents import agent_column, judge_environments, with_agents
from replaycli.sources.detection.audit import audit
from replaycli.sources.detection.candidates import (
    Candidate,
    are_siblings,
    as_agents,
    axes_as_episodes,
    candidates_in,
    mapped_keys,
)
from replaycli.sources.detection.headings import has_named_states, headings_error
from replaycli.sources.detection.logs import put_in_episodes
from replaycli.sources.detection.nesting import sample_place
from replaycli.sources.detection.ordering import put_in_order
from replaycli.sources.detection.proposals import PROPOSERS
from replaycli.sources.detection.readings import (
    MOST_COMMANDS,
    Reading,
    RefusalError,
    agents_error,
    ambiguity_error,
    describe_difference,
    several_buffers_error,
)
from replaycli.sources.detection.roles import assign_roles, with_rare_rows
from replaycli.sources.facts import column_name, with_command
from replaycli.sources.layout import Layout, LayoutMismatchError, ReadOptions
from replaycli.sources.layout_file import value_text
from replaycli.sources.libraries import LIBRARIES
from replaycli.sources.steps import Steps
from replaycli.sources.tables.agent_levels import LEVELS
from replaycli.sources.tables.builder import Place, build_table
from replaycli.sources.tables.preparation import with_columns_for
from replaycli.sources.user_map import UserMap
from replaycli.sources.values import (
    SEQUENCES,
    children,
    describe,
    length_of,
    outline,
    path_text,
    plain,
)

# Lists that hold the steps of an unfinished episode or n-step return, beside the real buffer.
SCRATCH_WORDS = re.compile(r"n_?step|te?mp|cache|current|pending|local|ongoing")
NO_AGENTS = (
    "no two of its states, actions, rewards and flags have a value for each of several agents; if the agents take "
    "turns, row by row, add --pin environments=N, and if a column names them, --pin agents=COLUMN; if the "
    "columns have unusual names, add --map"
)


class Failure(NamedTuple):
    """Why a candidate could not be read. `command` converts just that one."""

    candidate: Candidate
    error: InputError
    command: tuple[str, ...]


def choose_reading(root: Any, options: ReadOptions) -> tuple[Reading, Steps]:
    """The reading of a loaded file, and its steps. Raises `RefusalError` if no buffer or reading is clearly best."""
    start = Place(root).inner(options.pins.get("select", ""), "select")
    reading, steps = _chosen_among(candidates_in(start, options), start, options)
    may_be_agents, why = (False, "") if "agents" in options.pins else judge_environments(reading, steps)
    if why and not options.pins.keys() & {"axes", "environments"}:
        with suppress(InputError):
            reading, steps = choose_reading(root, replace(options, agents=True))
            return reading.with_fact("agents_shown", why=why), steps
    if may_be_agents and options.no_guess:
        raise agents_error(reading, options)
    return reading.with_layout(guess=True, agents="").with_fact("maybe_agents") if may_be_agents else reading, steps


def _chosen_among(candidates: list[Candidate], start: Place, options: ReadOptions) -> tuple[Reading, Steps]:
    read, failed = {}, []
    for candidate in candidates:
        path = path_text(where := candidate.place.where)
        needs_select = start.where or len(candidates) > 1
        command = (*options.command, *(("--select", path) if needs_select and path else ()))
        try:
            read[where] = _best_reading(_readings_of(candidate, options), replace(options, command=command))
        except InputError as error:
            failed.append(Failure(candidate, error, command))
    real = [where for where in read if not SCRATCH_WORDS.search(path_text(where[len(start.where) :]).lower())]
    if len(places := real if real or failed else list(read)) > 1:
        axes = axes_as_episodes(candidates[0]) if are_siblings(candidates, start) else None
        readings = {path_text(where): read[where][0] for where in places}
        are_alike = len({one.table.rows for one in readings.values()}) == 1 and as_agents(candidates, start) is not None
        raise several_buffers_error(readings, options, axes, are_alike=are_alike)
    if not places and options.agents and (joint := as_agents(candidates, start)):
        return _chosen_among([joint], start, options)
    if not places:
        raise _nothing_found(start, failed, options)
    reading, steps = read[places[0]]
    others = [one.place.where for one in candidates if one.place.where != places[0] and not one.is_vague]
    if others:
        undecided = [one.candidate.place.where for one in failed if isinstance(one.error, RefusalError)]
        other = next((path_text(where) for where in (*read, *undecided) if where in others), None)
        paths = list(map(path_text, others))
        reading = reading.with_fact("other_places", path=path_text(places[0]), others=paths, other=other)
    return reading, steps


def _readings_of(candidate: Candidate, options: ReadOptions) -> list[Reading]:
    """A candidate's distinct readings, best first. If none is supported, raises the likeliest nesting's error."""
    pins = {key: value for key, value in options.pins.items() if key != "select"}
    places = {replace(one, select=path_text(place.where), **pins): place for one, place in candidate.nestings.items()}
    errors: dict[Layout, InputError] = {}

    def attempt(layout: Layout, *, on_a_sample: bool) -> list[Reading]:
        prior = priors.SECOND_AXIS * (layout.axes in (layouts.ROWS_BY_STEP, layouts.COLUMNS_OF_EPISODES))
        source = places[layout], layout
        try:
            if on_a_sample and layout.agents not in LEVELS:
                source = sample_place(*source, mapped_keys(options))
            return sorted((one.with_layout(prior) for one in _read(*source, options)), key=_rank)
        except InputError as error:
            errors[layout] = error
            return []

    if (first := next(iter(places))).partition and len(places) > 1:
        if found := attempt(first, on_a_sample=False):
            return found
        del places[first]
    on_samples = {layout: attempt(layout, on_a_sample=True) if len(places) > 1 else [] for layout in places}
    ranks = {layout: _rank(found[0]) if found else (True, float("inf")) for layout, found in on_samples.items()}
    found, best = [], None
    for layout in sorted(places, key=ranks.__getitem__):
        # Only the nestings that come close to the best on a sample are worth building whole.
        if best is None or ranks[layout] < (best[0], best[1] + priors.NAME):
            found += attempt(layout, on_a_sample=False)
            best = best or (ranks[layout] if found else None)
    if not found or (
        not any(one.supported and not _may_be_episodes(one) for one in found) and next(iter(places)) in errors
    ):
        error = next((errors[layout] for layout in places if layout in errors), None)
        if error is None and (options.agents or options.pins.get("agents")):
            raise LayoutMismatchError(NO_AGENTS, "agents")
        raise error or LayoutError(
            "no two of its slots could be states and actions; if it has several agents, pass --agents"
        )
    distinct: dict[Layout, Reading] = {}
    return [one for one in sorted(found, key=_rank) if distinct.setdefault(one.layout, one) is one]


def _may_be_episodes(reading: Reading) -> bool:
    """Episodes that can't be read as such look like rows whose values are ragged."""
    if reading.layout.bandit:
        return False
    # By position, ragged states beside their next ones look like the columns of an episode too.
    roles = ("actions", "observations") if reading.table.named else ("actions",)
    return any(
        slot and slot.is_padded for slot in (reading.table.slot(reading.layout.label_of(one) or "") for one in roles)
    )


def _rank(reading: Reading) -> tuple[bool, float]:
    return not reading.supported, -reading.score


def _read(place: Place, layout: Layout, options: ReadOptions) -> list[Reading]:
    """Builds the table of one nesting, and scores each way to fill in the rest of its layout."""
    user_map, pinned = UserMap.parse(options.map), set(options.pins)
    if layout.library:
        if not LIBRARIES[layout.library].recognises(saved := place.container()):
            raise LayoutMismatchError(f"it is not in the format of {layout.library}", "library")
        table = LIBRARIES[layout.library].read(saved, options)
        layout = replace(layout, **{key: value for key, value in table.library_layout.items() if key not in pinned})
        # Its format says all but how much of a preallocated storage was written.
        pinned |= {*table.library_layout, *(key for key in PROPOSERS if key != "written")}
    else:
        try:
            table = build_table(place, layout, mapped_keys(options))
        except InputError as error:
            if "axes" in pinned and not isinstance(error, LayoutMismatchError):
                raise LayoutMismatchError(str(error), "axes") from None
            raise error from None
    table, given = with_columns_for(table, layout, user_map)
    if options.agents and not layout.agents:
        layout = replace(
            layout, agents=layouts.TURNS if layout.environments > 1 else agent_column(table) or layouts.VALUES
        )
    readings = [put_in_episodes(Reading(layout, table), given, {*options.pins, *table.library_layout})]
    pinned |= {"columns"} if user_map.names else set()
    for key, propose in PROPOSERS.items():
        if key == "offsets" and user_map.names:
            readings = [one.with_layout(columns=user_map.columns(one.arranged())) for one in readings]
        if key not in pinned:
            readings = [proposed for reading in readings for proposed in propose(reading)]
    # Moving a flag would hide the very fault that is being looked for.
    readings = [one for one in readings if not (options.as_stored and one.arranged().offsets)]
    complete, found, errors = "columns" in options.pins, list[Reading](), []
    for reading in readings:
        try:
            scored = assign_roles(reading, complete=complete, believe_names=options.as_stored)
            found += scored if complete else filter(None, map(with_rare_rows, scored))
        except InputError as error:
            errors.append(error)
    if table.headed and not given and not any(map(has_named_states, found)):
        raise (
            headings_error(readings[0], options)
            if not errors or not isinstance(errors[0], LayoutMismatchError)
            else errors[0]
        )
    if errors and not found:
        raise errors[0]
    found.sort(key=_rank)
    joint = [with_agents(reading, options.pins) for reading in found]
    # Far down, some reading takes the next states for actions, and so their dimensions for agents.
    if found and not any(
        new and old.score > found[0].score - priors.CHAIN / 2 for old, new in zip(found, joint, strict=True)
    ):
        if (lag := found[0].lag) == 1 or "agents" in pinned or layout.agents != layouts.VALUES:
            return []
        return _read(place, replace(layout, agents=layouts.TURNS, environments=lag), options)
    return [reading for reading in joint if reading]


def _best_reading(readings: list[Reading], options: ReadOptions) -> tuple[Reading, Steps]:
    """The first of the ranked readings, put in order, if it leads clearly and passes the audit."""
    best, *others = readings
    pinned = {*options.pins, *(["columns"] if options.map else [])}

    def completed(reading: Reading) -> tuple[Reading, Steps]:
        return put_in_order(reading, options, {*pinned, *reading.table.library_layout})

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
        return ambiguity_error(doubt, offered, readings, options)

    if not best.supported:
        has_states = not best.reasons[best.layout.label_of("observations") or ""].guessed
        raise refusal(f"nothing shows which slot holds the {'actions' if has_states else 'observations'}")
    rivals = [one for one in others if one.supported or one.table is best.table]
    if close := [one for one in rivals if one.score > best.score - priors.LEAD]:
        raise refusal(describe_difference(best, close[0]))
    if any(one.layout.axes != best.layout.axes and one.evidence > best.evidence - priors.LEAD for one in rivals):
        best = best.with_layout(guess=True, axes=best.layout.axes).with_fact("custom_axes", axes=best.layout.axes)
    reading, steps = completed(best)
    doubts = list(audit(reading, steps, pinned))
    if refused := next((doubt for doubt in doubts if doubt.refuses), None):
        raise refusal(refused.fact.statement, refused.better)
    roles = reading.layout.columns
    guesses = [f"{column_name(label)} as {role}" for label, role in roles if reading.reasons[label].guessed]
    guesses += [f"{key} = {value_text(reading.layout, key)}" for key in sorted(reading.guesses)]
    if guesses and options.no_guess:
        raise refusal(f"only custom speaks for {listed(guesses)}, and --no-guess is set")
    return replace(reading, facts=(*reading.facts, *(doubt.fact for doubt in doubts))), steps


def _nothing_found(start: Place, failed: list[Failure], options: ReadOptions) -> InputError:
    """The error of the longest candidate that failed, or else an outline of what the file holds."""
    node = plain(start.value)
    if failed and (not (first := failed[0].candidate).is_vague or len(children(node)) < 2 or first.place is start):
        return _error_of_longest(start, failed, options)
    if isinstance(node, SEQUENCES) and all(item is None for item in node):
        return InputError(f"the buffer is empty: it is {describe(start.value)}{', all None' if node else ''}")
    message = (
        f"this is not a replay buffer that replaycli recognises: no rows, columns or episodes of states and actions "
        f"were found in\n{outline(start.value)}\nIf they are there, point to them with --select PATH, and name them "
        "with --map, such as --map obs=KEY,action=KEY,reward=KEY. If a level holds several agents, pass --agents"
    )
    command = () if options.converting else options.command
    return LayoutError(with_command(message, command, ("--select", "PATH", "--map", "obs=KEY,action=KEY,reward=KEY")))


def _error_of_longest(start: Place, failed: list[Failure], options: ReadOptions) -> InputError:
    """The longest candidate's error, with its path, and with whole commands for a user who is not running convert."""
    candidate, error, command = max(failed, key=lambda one: length_of(plain(one.candidate.place.value)) or 0)
    message = str(error)
    if isinstance(error, LayoutMismatchError) and not options.converting:
        message = with_command(message, command, error.advice)
    if candidate.place is not start:
        tree = f"\nIf the buffer is elsewhere, pick it with --select PATH. The file holds:\n{outline(start.value)}"
        tree = tree if options.converting else with_command(tree, options.command, ("--select", "PATH"))
        message = f"{path_text(candidate.place.where)}: {message}{tree if len(failed) > 1 else ''}"
    if isinstance(error, RefusalError):
        return RefusalError(message, error.reading)
    if isinstance(error, LayoutMismatchError):
        return LayoutMismatchError(message, error.key)
    return error if candidate.place is start else type(error)(message)
