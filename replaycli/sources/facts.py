"""What was done to a source, or noticed in it, as data. The history stores the data; the sentences are made here."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from string import Formatter
from typing import Any

from replaycli.reporting import counted, listed

# In these, {n:row} is "1 row" or "2 rows", {x:list} is a short list, {x:all} a long one, and {x:slot} is a column as
# messages call it. {flags} is the fact's entry in ADVICE.
NOTES = {
    "custom_axes": "guess: the axes are {axes:list}, as is the custom; the data would allow others",
    "title_lines": "skipped {count:line} above the header",
    "units_row": "skipped line {line}, which holds units",
    "comments": "skipped the comments among the rows, first on line {line}",
    "repeated_header": "skipped the header where it is repeated, first on line {line}",
    "encoding": "guess: the text is not UTF-8, and was read as {encoding}, which gives {example!r}; a layout or a pin "
    "can name another encoding",
    "decimal_commas": "commas were read as decimal points",
    "parts": "joined {count:part} of one table",
    "grouped": "{column:slot} groups rows that stood apart into {count:episode}",
    "made_text": "{column} is text in half of the files or more, so it was read as text in all",
    "members": "{column} joins {columns:all}",
    "filled_down": "{column:slot} has each id only once, so an empty cell was taken for the id above it",
    "sorted": "put the rows of {count:episode} in the order of {column:slot}",
    "guessed": "guess: {setting}, though nothing in the data shows it; {flags} leaves the rows as they stand",
    "uneven_steps": "{column:slot} is not evenly spaced, so a step that is missing can't be seen",
    "spelled": "in {column}, {text!r} was read as {value}, and the other cells likewise",
    "padded": "{column} has leading zeros, as in {text!r}, and was read as numbers; {flags} keeps them",
    "time_axis": "time runs along the {end} axis of {paths:list}",
    "time_axis_guess": "guess: time runs along the {end} axis of {paths:list}, the longer; {flags} takes the other",
    "unfilled": "skipped {count:unfilled slot}",
    "empty_episodes": "skipped {count:episode} with no steps",
    "windows": "each item is a window that starts one step later, so its first row was taken",
    "reset_infos": "{column:slot} holds reset's (observation, info) in {count:row}; the info was not kept",
    "absent": "{column:slot} is absent in {count:row}, which hold {filler}{known:flag}",
    "priorities": "priorities were recovered from the sum tree as leaf ** (1 / {key}), with {key} = {alpha:g}",
    "unwritten": "{key} is {value:,}: left out {count:unwritten row}",
    "divided": "{key:slot} divides the rows into {count:episode}",
    "padding": "{key:slot} gives each episode's length: left out {count:step} of padding",
    "unrolled": "unrolled the ring, oldest row first: {key} is {value:,}",
    "environments": "separated {count:parallel environment}, one after another",
    "agents": "each row holds {count:agent}: {names:list}",
    "maybe_agents": "guess: the runs were read apart, as environments or episodes; if they are agents that acted "
    "together, pass {flags}",
    "agents_shown": "they are agents, not parallel environments, since {why}; {flags} separates them",
    "ragged": "padded {fields:list} with zeros to the longest row, and stored each row's length under lengths/",
    "other_total": "{column:slot} has a total that is not the sum of its other members, so that alone gives the {role}",
    "bandit": "each of the {count:row} is an episode that terminates",
    "final_rows": "each episode's last row holds no step, only the values after the one before",
    "spare": "left out the {which} value of {columns:list} in each episode, which belongs to no step",
    "constraint": "{column:slot} holds the constraint signal, so it goes to both rewards and costs",
    "none_ends": "the next state is None in {count:row}, which are taken for terminals",
    "next_unknown": "the source lacks the next observation of {count:row}: next_known is false there",
    "next_borrowed": "next observations come from the following row; next_known is false in the {count:row} that no "
    "row continues",
    "resets": "found {count:reset} with no flag, marked as {ending}s",
    "episode_ends": "{count:episode} ended with no flag, and got a {ending}",
    "time_limit": "at {limit:step}, turned {ends:terminal} into timeouts, and made {cuts:cut} in longer runs",
    "gaps": "found {count:break} with no flag: gaps, not timeouts, since rows were dropped, moved or noised",
    "shuffled": "no row continues the one before it, so the rows are shuffled or noised, and each is a fragment of its "
    "own; if they are in time order, pass {flags}",
    "assumed": "each row is taken to follow the last, up to a flag, though the states don't chain",
    "unseen_limits": "the source has no next observations and no flag for time limits, so a reset that is not flagged "
    "can't be seen; replaycli validate looks for jumps",
    "goes_on": "{column:slot} ends an episode in {count:row} where the states go on, first in row {row}",
    "maybe_reward": "{column:slot} could be the reward, of which there is none; if it is, pass {flags}",
    "renamed": "{column:slot} is stored as {name}, since the name {wanted} is taken",
    "not_stored": "not kept, being neither rows nor plain values, or too large: {paths:list}",
    "times": "dates and times are stored as seconds since 1970, in {fields:list}",
    "cast": "--dtype makes {fields:list} {dtype}",
    "lacks": "the source has no {roles}, and none are made up",
    "imitation": "samplers pass over a row whose next observation is unknown, unless it is terminal; to draw every "
    "row, as for imitation, give them fields=['observations', 'actions']",
    "stack_padding": "left out {count:row} of zeros that pad the starts of episodes for stacks of {stack}; frames are "
    "single, and a sampler's FrameStack({stack}) stacks them",
    "guessed_padding": "guess: left out {count:row} of zeros at the starts of episodes, as padding for stacks of "
    "{stack}; frames are single, and a sampler's FrameStack({stack}) stacks them",
    "final_steps": "the last step has no action or reward in {count:episode}, and gives only the final observation; "
    "{flags} makes it a row",
    "real_last_steps": "the last step has an action or a reward in {count:episode}, where RLDS calls for none, so it "
    "is kept as a row; if those are only fillers, {flags} makes it the final observation",
    "blank_last_steps": "the last step is kept as a row in {count:episode} where its action and reward are zeros; if "
    "those are only fillers, {flags} makes it the final observation",
    "unflagged_last_steps": "neither is_last nor is_terminal marks the end of {count:episode}, so the last step is a "
    "row; {flags} makes it the final observation",
    "jpeg_files": "the frames of {columns:list} are JPEG files, which {flags} stores as they are, in far less room",
    "blank_chunks": "{column} lacks chunks, such as the file {key}, which were filled with {fill}",
    "inner_ends": "{column:slot} would end an episode in {count:row} where the source goes on, so it is kept as it is",
    "large_chunks": "each chunk of {column} takes {size}, and is decoded whole, which needs up to three times that",
    "either_end": "{column} is read as terminals, though LeRobot sets it at time limits too; if they are "
    "time limits, pass {flags}",
    "all_splits": "read the episodes of all its splits, {splits:list}; replaycli filter can pick one by {column}",
    "counted_frames": "each row was given its video's following frame, whatever their times",
    "millimetres": "{column} holds depths, which were decoded to millimetres",
    "jpeg": "the images were stored as JPEG, which is lossy, and are decoded",
    "last_frames": "the buffer kept only the last frame of each stacked observation",
    "relabelled": "sampling had relabelled {count:row} in place; their original goals and rewards were put back",
    "joined": "the items continue each other, and were joined into the steps of {count:environment}",
    "success_flags": "dones is set in {count:row} inside a demonstration, which goes on after them",
    "unfit_space": "the source's {key}, {space}, is left off the card, since {why}",
    "unscaled": "scaled the actions from [-1, 1] back to the action space's {bounds}",
    "scaled": "the actions are kept as stored, within [-1, 1], but the action space is {bounds}; Stable-Baselines3's "
    "algorithms store them rescaled, which {flags} undoes",
}
WARNINGS = {
    "not_kept": "{column:slot} was not kept: {why}",
    "dataset_below": "the folder {name} is a {format} dataset, and was left out; to read it, give that folder",
    "unread_files": "not read, being no part of the dataset: {paths:list}",
    "absent_chunks": "{column} lacks chunks, such as the file {key}, which were filled with {fill}: zarr leaves out "
    "those that hold nothing else, but so does a partial copy; if the store is whole, pass {flags}",
    "absent_frames": "{column} has no frames for {count:row}, since {why}",
    "absent_episodes": "the files have no rows for {count:listed episode}, first for episode {first}: {why}",
    "unlike_counts": "episode {episode} has {rows:row}, but {frames:frame} of {column}, so pairing them in order "
    "may be wrong",
    "other_tables": "left out {count:Parquet file} with none of the dataset's features, first {first}",
    "unlike_meta": "the files have {found:row} where meta/ states {stated}, {what}; all rows were read",
    "matlab_class": "a MATLAB {name} can't be read, so {paths:list} was left out; to keep such an X, save {way}",
    "sparse_keys": "{column:slot} keeps gaining keys, and each would fill every row, so {count:key} that few rows have "
    "were left out, such as {keys:list}; --limit sparse_keys=VALUE raises the limit from {limit}",
    "matched_twice": "{pattern} also matches {columns:list}, which the map gives another role too",
    "ids_recur": "an id in {column:slot} comes back after others in {count:place}, and starts a new episode there; if "
    "all rows with one id are one episode, pass {flags}",
    "odd_step": "guess: {column:slot} orders the rows, though neither its name nor the states show it; {flags} leaves "
    "them as they stand",
    "other_ids": "rows with another {column} were linked, though it may tell episodes apart; if so, pass {flags}",
    "missing_steps": "{column:slot} shows {count:missing step}, first after {where}, which leave gaps; if none is "
    "missing, pass {flags}",
    "repeated_steps": "{column:slot} is repeated in {count:row}, first at {where}: all are kept, in the file's order, "
    "with a gap between them unless the states go on",
    "restarts": "{column:slot} starts again in {count:place}, first after {where}, so the same steps are repeated: "
    "a new episode starts there unless the states go on",
    "late_starts": "the first steps are missing in {count:episode}, first at {where}: each is a fragment",
    "holes": "{column:slot} has no value in {count:row}, first in row {row}, where the {role} hold {filler}",
    "unique_text": "{column:slot} has other text in each row, such as {example}, so its codes only count the rows: "
    "encoded values and the names of files are kept as they are written",
    "doubted": "{column:slot} is kept as text: {why}",
    "rounded": "{column:slot} holds large integers that were rounded, since no dtype holds all of its values",
    "grown": "{name} grew while it was read, so its newest rows may be missing, and its last one cut short",
    "footer": "left out line {line} of {column}, which seems to be {what}, not a step: {text!r}",
    "other_records": "left out {count:row}, first row {row}, with {keys:list} and no state or action",
    "inner_totals": "line {line} of {column} may hold totals, but stands among the steps, and was read as one",
    "alike_labels": "{column} has both {first!r} and {second!r}, which are kept as two labels",
    "same_heading": "two columns are called {column}, so the later one is read as {name}",
    "no_such_text": "{column} is pinned as text, but no column is called that",
    "other_places": "read {path}, not {others:list}, which may hold steps too; {flags} picks another",
    "returns": "{key} has {count:value} for {rows:row}, so it is kept as metadata, not as rewards",
    "only_newest": "{key} has {count:value} for {rows:row}, so it is kept as metadata; PPO's storage is like that, and "
    "sets done a row late: if that was not noticed, pass {flags}",
    "no_alpha": "{path} is a sum tree, but the file holds no alpha, so its leaves are kept as they are; make "
    "priorities with: replaycli set FILE 'priorities = sum_tree_leaves ** (1 / ALPHA)'",
    "blank_rows": "left out the last {count:row}: all zeros, taken to be unwritten",
    "blank_doubted": "the zeros past {key} may be a full ring's oldest data; {flags} keeps them",
    "blank_steps": "left out {count:step} of zeros that end episodes, taken for padding",
    "blank_kept": "{count:row} of zeros at the end may be unwritten; {flags} leaves them out",
    "data_left_out": "the {count:row} past {key} are not blank, but were left out; {flags} keeps them",
    "size_doubted": "{key} is {value:,}, but the rows past it look like data, so they were kept; if they are stale, "
    "pass {flags}",
    "length_doubted": "{key:slot} could be each episode's length, but what lies past it is not blank, so it was kept",
    "cursor_doubted": "{key} is {value:,}, but nothing shows that it is a ring's cursor, so the rows stay in stored "
    "order; if it is, pass {flags}",
    "seam_unknown": "this is a ring that wrapped, but nothing shows which of its breaks is the seam: the rows stay in "
    "stored order, and the seam counts as an episode's end",
    "seam_unseen": "this is a full ring of episodes, whose seam can't be seen in the data, so their order is a guess "
    "(cursor = {cursor}); {flags} starts at episode 1 as stored, and so on",
    "bad_turn": "with cursor = {cursor}, the last row leads to the first, so the ring's seam is elsewhere; "
    "{flags} finds it",
    "bad_split": "the states don't chain once the rows are split into environments",
    "maybe_turns": "each state is most like the one {lag} rows on, so {lag} environments may take turns; if they do, "
    "pass {flags}",
    "n_step": "each next observation lies {lag} rows ahead, so these seem to be n-step transitions",
    "columns_over": "the cut of the array leaves the columns {columns:list} over; if they are goals, or belong to the "
    "states or the actions, change the ranges in {flags}",
    "like_action": "{column:slot} could be the reward, or part of the action",
    "unusable": "{column:slot} stands among the usual slots, but {why}",
    "against_name": "in {column:slot}, {value}, not {other}, was taken to end an episode, despite its name",
    "late_flag": "{column:slot} marks the first row of an episode, so each flag was moved back one row",
    "swapped": "{now:slot} holds the {after:slot} of the following row, so either the rows are newest first, or the "
    "two are swapped; if they are swapped, pass {flags}",
    "in_place": "each row's next observation equals its observation: one array may have been changed in place",
    "odd_flag": "{column:slot} holds neither 0 nor 1 in row {rows:list}, where no end was set",
    "odd_reward": "{column:slot} holds NaN or infinity in row {rows:list}",
    "inverted": "{column:slot} ends an episode in nearly every row, so it may be inverted; if it is, pass {flags}",
    "maybe_flag": "{column:slot} could be the flag that ends episodes; if it is, pass {flags}",
    "flags_unmatched": "{column:slot} holds flags that do not match the rewards, so it is not read as costs",
    "flags_stale": "the violation flags are set in {count:row} with no violation, and may be stale",
    "unrelated": "neighbouring rows are no more alike than any others, so they seem shuffled, and no next observation "
    "is known; if they are in time order, pass {flags}",
    "unseen_resets": "the source has no next observations and no flags, so a reset that is not flagged can't be seen; "
    "replaycli validate looks for jumps",
    "maybe_bandit": "no row has a next observation or a flag; if each stands alone, as a bandit's does, pass {flags}",
    "split": "split {count:episode} that broke off inside, after row {rows:list} of the output; the rows that follow "
    "each break may be stale, and are kept as a fragment",
    "period": "the episodes' lengths are multiples of {period:,}, so some resets may have landed on the state that "
    "was just left; if that is the time limit, pass {flags}",
    "false_timeouts": "the states go straight on after {count:timeout}, first in row {row}, in the middle of an "
    "episode; if no reset took place, replaycli repair FILE --mend false_timeouts joins the pieces",
    "undrawn_rewards": "no sampler can draw {count:reward} unlike any other, on last rows whose next observation is "
    "unknown; if the task ends there, replaycli set FILE '{assignment}' lets them be drawn",
    "no_episodes": "the rows are in no order, so --time-limit changed nothing",
    "no_time_limits": "the buffer did not record time limits, so every done is taken for a terminal",
    "stretches": "nothing shows that the items begin where episodes do, so each starts as a fragment; if each is a "
    "whole episode, pass {flags}",
    "hindsight": "with offline sampling, HER stores relabelled copies among the real steps; they are kept, so no "
    "episode is whole",
    "first_end_unknown": "the first episode is partly overwritten, and lacks the infos that tell a time limit from a "
    "terminal, so its end is taken for a terminal",
    "dropped_steps": "left out the action and reward of the last step of {count:episode}, which are not zeros; {flags} "
    "keeps them",
    "inner_flags": "{column} is also set in {count:step} inside episodes, where it is only kept as a field: each "
    "record is read as one episode",
    "invalid_episodes": "{column} marks {count:episode} as invalid, and they are kept",
    "absent_shards": "the episodes of {count:shard} of {total:,} are left out, since these are not there: {names:list}",
    "pointer_shards": "the episodes of {count:shard} of {total:,} are left out, since these are Git LFS pointers: "
    "{names:list}; fetch them with: git lfs pull",
    "shard_length": "{name} holds {count:episode}, where dataset_info.json says {stated:,}",
    "last_log": "{key} is {value:,}, so the {count:row} past it were left out, as Dopamine would, though they look "
    "like steps: in a run's last log, they repeat the log before",
    "no_add_count": "the checkpoint has no add_count, so {count:row} of {capacity:,} were read, up to the last that is "
    "not zeros, as they are stored: a ring's seam can't be seen, nor stray bytes in rows that were never written",
    "summed": "the buffer holds n-step returns, so its rewards are sums, and its next observations lie n steps on",
}
# The flags of convert that a fact advises. {map} names every role, so that it can take the place of the user's --map.
ADVICE: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("shuffled", "unrelated"), ("--assume-ordered",)),
    **dict.fromkeys(
        ("maybe_reward", "maybe_flag", "columns_over", "swapped", "inverted", "other_ids"), ("--map", "{map}")
    ),
    "either_end": ("--map", "timeout={column}"),
    "maybe_agents": ("--agents",),
    "agents_shown": ("--pin", "agents=none"),
    "maybe_bandit": ("--bandit",),
    "odd_step": ("--pin", "step=none"),
    **dict.fromkeys(("blank_doubted", "data_left_out"), ("--pin", "written=all")),
    **dict.fromkeys(("blank_kept", "size_doubted"), ("--pin", "written={key}")),
    "missing_steps": ("--assume-ordered",),
    "ids_recur": ("--pin", "grouped=yes"),
    "guessed": ("--pin", "{undone}"),
    "time_axis_guess": ("--pin", "time_axis={other}"),
    "scaled": ("--unscale-actions",),
    "padded": ("--pin", "{pin}"),
    "other_places": ("--select", "{other}"),
    "only_newest": ("--pin", "offsets={flag} +1"),
    "cursor_doubted": ("--pin", "cursor={key}"),
    "seam_unseen": ("--pin", "cursor=1"),
    "bad_turn": ("--pin", "cursor=auto"),
    "maybe_turns": ("--pin", "environments={lag}"),
    "period": ("--time-limit", "{period}"),
    "absent_chunks": ("--pin", "blank_chunks=yes"),
    "stretches": ("--pin", "lengths=all"),
    **dict.fromkeys(("final_steps", "dropped_steps"), ("--pin", "last_steps=rows")),
    **dict.fromkeys(("real_last_steps", "unflagged_last_steps"), ("--pin", "last_steps=final")),
    "jpeg_files": ("--compression", "jpeg"),
    "blank_last_steps": ("--pin", "last_steps=blank"),
}
# What is said in place of more than a few facts of one kind.
SUMMARIES = {
    "footer": "left out the last lines of {count:table}, which seem not to be steps: {columns:list}; in the first, "
    "line {line} is {text!r}",
    "absent": "{count:column} are absent in some rows, which hold NaN, or else 0 or false beside a _known flag: "
    "{columns:list}",
    "not_kept": "{count:column} were not kept: {columns:list}; the first because {why}",
    "rounded": "{count:column} hold large integers that were rounded, since no dtype holds all their values: "
    "{columns:list}",
}
MOST_ALIKE, MOST_MEMBERS = 5, 24


@dataclass(frozen=True)
class Fact:
    """A key of `NOTES` or `WARNINGS`, and the plain values that its sentence needs."""

    kind: str
    data: Mapping[str, Any]
    command: tuple[str, ...] = ()
    """The convert command to add the advice to, where the user is running another."""
    in_memory: bool = False
    """Whether the source is no file, so that the advice is given as keywords."""

    def __str__(self) -> str:
        if self.kind in ADVICE and not self.advice:
            return self.statement
        flags = command_text(self.advice) if self.in_memory else shlex.join(self.advice)
        sentence = _Wording().format(self._template, **self.data, flags=flags)
        return with_command(sentence, self.command, self.advice)

    @property
    def advice(self) -> list[str]:
        """The flags of convert that it advises. Empty if there are none, or a value that they need is None."""
        return [] if None in self.data.values() else [word.format(**self.data) for word in ADVICE.get(self.kind, ())]

    @property
    def statement(self) -> str:
        """The sentence without its advice, which follows the template's semicolon."""
        return _Wording().format(self._template.partition(";")[0], **self.data)

    @property
    def _template(self) -> str:
        return NOTES.get(self.kind) or WARNINGS[self.kind]


def command_text(words: Sequence[str]) -> str:
    """A command as a shell takes it. Data in memory has only flags, which are given as keywords of `convert`."""
    if words and not words[0].startswith("--"):
        return shlex.join(words)
    keywords: dict[str, Any] = {}
    for flag, value in zip(words, [*words[1:], "--"], strict=False):
        if flag == "--pin":
            keywords.setdefault("pin", []).append(value)
        elif flag.startswith("--"):
            is_count = flag == "--time-limit"
            keywords[flag[2:].replace("-", "_")] = value.startswith("--") or (int(value) if is_count else value)
    return ", ".join(f"{name}={value!r}" for name, value in keywords.items())


def with_command(message: str, command: Sequence[str], advice: Sequence[str]) -> str:
    """A message that advises flags of convert, with the whole command on a line of its own."""
    if not (command and advice):
        return message
    line = shlex.join([*command, *advice])
    return f"{message}\nOnly convert takes {advice[0]}, so run this and use its output:\n  {line}"


def fact(kind: str, **data: Any) -> Fact:
    return Fact(kind, data)


def sentences(facts: Iterable[Fact], kinds: Mapping[str, str]) -> tuple[str, ...]:
    """The notes or the warnings among some facts. Many of one kind are summed up, and none is said twice."""
    chosen = [one for one in facts if one.kind in kinds]
    summaries = {}
    for kind, template in SUMMARIES.items():
        alike = [one.data for one in chosen if one.kind == kind]
        if len(columns := dict.fromkeys(data["column"] for data in alike)) > MOST_ALIKE:
            summaries[kind] = _Wording().format(template, **{**alike[0], "count": len(columns), "columns": columns})
    return tuple(dict.fromkeys(summaries.get(one.kind) or str(one) for one in chosen))


def column_name(label: str) -> str:
    """A column's name in messages: `slot 3` for a position, and otherwise its label."""
    return f"slot {label}" if label[:1].isdigit() else label


class _Wording(Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec == "flag":
            return f", and {value} is false there" if value else ""
        if format_spec == "all":
            return listed(value, MOST_MEMBERS)
        if format_spec in ("list", "slot"):
            return listed(value) if format_spec == "list" else column_name(value)
        return counted(value, format_spec) if len(format_spec) > 1 else format(value, format_spec)
