"""How `merge` joins inputs whose rows are of unlike shapes: ragged values of unlike widths, and other agents."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from replaycli.edits.fields import with_partners
from replaycli.edits.output import release
from replaycli.edits.plan import scan
from replaycli.errors import InputError
from replaycli.expressions.names import spelled
from replaycli.padding import check_padding, is_real, lengths_name, ragged_fields, resized, with_width
from replaycli.parts import ALL_PARTS, GROUPS, TIMEOUT_PARTS, agents_in, for_each_part, is_parts, owners_of, parts_in
from replaycli.reporting import Reporter, listed
from replaycli.schema import END_FLAGS, Block, Field, members, root_of
from replaycli.store.buffer import Buffer
from replaycli.store.joined_cards import where_each

FLAG_PARTS = {ALL_PARTS[whole]: whole for whole in END_FLAGS}
"""An input that lacks one of these has the row's flag for every agent."""


@dataclass(frozen=True)
class JointShapes:
    """What the inputs' rows are fitted to."""

    axes: Mapping[str, int]
    """The ragged axis of a row, for the fields that have lengths in some input."""
    shapes: Mapping[str, tuple[int, ...]]
    """The shape of a row, for those fields and for the parts in `by_agent`."""
    agents: tuple[str, ...]
    """All agents, if the inputs list them in unlike ways and can be joined by their names."""
    by_agent: tuple[str, ...]
    """The parts that get a value for each of those."""
    members: tuple[str, ...]
    """The fields of the agents that some input lacks."""

    @classmethod
    def of(cls, buffers: Sequence[Buffer], teams: Sequence[tuple[str, ...]], *, fill: bool) -> "JointShapes":
        """`teams` are from `teams_of`. Other agents are joined only with `fill`."""
        axes, shapes = {}, {}
        for name, axis in {one for buffer in buffers for one in _ragged_axes(buffer.fields).items()}:
            having = [buffer.fields for buffer in buffers if name in buffer.fields]
            if all(_fits(name, axis, fields, having[0][name].shape) for fields in having):
                axes[name], shapes[name] = axis, max(fields[name].shape for fields in having)
        agents = tuple(dict.fromkeys(agent for team in teams for agent in team))
        strangers = [agent for agent in agents if not all(agent in team for team in teams)]
        pairs = list(zip(buffers, teams, strict=True))
        are_named = all(owners_of(one.fields, team) and not _on_axis(one.fields, team) for one, team in pairs)
        if len(set(teams)) == 1 or not are_named or (strangers and not fill):
            return cls(axes, shapes, (), (), ())
        by_agent = tuple(
            name
            for name in ALL_PARTS.values()
            if {set(one.fields[name].names or ()) == set(team) for one, team in pairs if name in one.fields} == {True}
        )
        lacking = tuple({name: None for buffer in buffers for name in owners_of(buffer.fields, strangers)})
        return cls(axes, shapes | dict.fromkeys(by_agent, (len(agents),)), agents, by_agent, lacking)

    def holds_zeros(self, name: str) -> bool:
        """Whether the field's filler is zero even among floats, as that of ragged values and of agents is."""
        return name in self.axes or root_of(name) in GROUPS

    def fitted(self, block: Block, own: Mapping[str, Field], fields: Mapping[str, Field]) -> Block:
        """The block of an input with the fields `own`, in the shapes of the output's `fields`."""
        block = dict(block)
        for name in self.axes.keys() & block.keys() & fields.keys():
            axis, rows = self.axes[name] + 1, block[name]
            lengths = block.setdefault(lengths_name(name), np.full(rows.shape[:axis], rows.shape[axis]))
            # In the joint table, the padding of text may have got another code.
            rows = rows if fields[name].labels is None else rows * is_real(rows, lengths)
            block[name] = with_width(rows, axis, fields[name].shape[axis - 1])
        for name in {*self.by_agent} & block.keys() & fields.keys():
            # An absent agent gets nothing, counts as terminated, and has the row's own timeout.
            parts = np.empty((len(block[name]), len(self.agents)), block[name].dtype)
            parts[:] = block["timeouts"][:, None] if name == TIMEOUT_PARTS else name in FLAG_PARTS
            parts[:, [self.agents.index(agent) for agent in own[name].names or ()]] = block[name]
            block[name] = parts
        for name in flag_parts(fields) - block.keys():
            block[name] = for_each_part(block[FLAG_PARTS[name]], fields[name].shape)
        return block


def padded_fields(
    shapes: JointShapes, parts: Sequence[tuple[Buffer, int]], fields: Mapping[str, Field], reporter: Reporter
) -> list[str]:
    """The fields that get wider in some input, within the limit. `parts` has each input with the rows that it gives."""
    padded = []
    for name in (name for name in fields if name in shapes.axes):
        axis, having = shapes.axes[name], [(one, rows) for one, rows in parts if name in one.fields]
        width = fields[name].shape[axis]
        if narrow := [one.path for one, _ in having if one.fields[name].shape[axis] < width]:
            total = sum(rows * _mean_length(one, name, axis, reporter) for one, rows in having if rows)
            mean = total / max(sum(rows for _, rows in having), 1)
            widest = next(one.path for one, _ in having if one.path not in narrow)
            check_padding(fields[name], sum(rows for _, rows in parts), width, mean, f"{name} of {widest}")
            reporter.note(f"padding {name} of {listed(narrow)} to the length {width:,}")
            padded.append(name)
    return padded


def teams_of(buffers: Sequence[Buffer], reporter: Reporter) -> list[tuple[str, ...]]:
    """Each input's agents. Those that come in another order along an axis without names are refused."""
    teams, firsts = [], dict[frozenset[str], tuple[Buffer, tuple[str, ...]]]()
    for buffer in buffers:
        teams.append(team := agents_in(buffer.card))
        release(buffer)
        first, usual = firsts.setdefault(frozenset(team), (buffer, team))
        if team == usual:
            continue
        found = f"the agents come in unlike orders: {where_each([(first.path, usual), (buffer.path, team)])}"
        order = [team.index(agent) for agent in usual]
        if _on_axis(buffer.fields, team):
            raise InputError(
                f"{found}; put each field that has an axis of agents, and the card's agents, in one order, as in "
                f"replaycli set {shlex.quote(str(buffer.path))} 'actions = actions[{order}]' ... "
                f"--meta agents={shlex.quote(','.join(usual))}"
            )
        extras = [
            name for name in buffer.fields if root_of(name) not in GROUPS and set(team).isdisjoint(name.split("/"))
        ]
        if doubtful := [name for name in extras if _has_axis(buffer.fields[name], team)]:
            reporter.warn(f"{found}; {listed(doubtful)} may hold a value for each, but is joined by position")
    return teams


def flag_parts(fields: Mapping[str, Field]) -> set[str]:
    """Those of the `FLAG_PARTS` that are among the fields."""
    return FLAG_PARTS.keys() & parts_in(fields, ALL_PARTS).values()


def how_to_pad(name: str, buffers: Sequence[Buffer]) -> str | None:
    """The command that declares a field ragged, if its inputs differ only in its length."""
    first, *others = (buffer for buffer in buffers if name in buffer.fields)
    shapes = {buffer.fields[name].shape for buffer in (first, *others)}
    if len(shapes) == 1 or () in shapes or len({shape[1:] for shape in shapes}) > 1 or is_parts(name):
        return None
    width = first.fields[name].shape[0]
    assignments = [f"{spelled(lengths_name(one))} = int32({width})" for one in with_partners([name], first.fields)]
    return shlex.join(["replaycli", "set", str(first.path), *assignments])


def _ragged_axes(fields: Mapping[str, Field]) -> dict[str, int]:
    return {name: len(fields[lengths].shape) for name, lengths in ragged_fields(fields).items()}


def _fits(name: str, axis: int, fields: Mapping[str, Field], usual: tuple[int, ...]) -> bool:
    """Whether an input's field has the `usual` shape but for this axis, and no other kind of lengths."""
    shape, has_lengths = fields[name].shape, bool(members(lengths_name(name), fields))
    is_alike = len(shape) == len(usual) > axis and resized(shape, axis, usual[axis]) == usual
    return is_alike and (not has_lengths or _ragged_axes(fields).get(name) == axis)


def _has_axis(field: Field, team: tuple[str, ...]) -> bool:
    return field.shape[:1] == (len(team),) and field.names is None


def _on_axis(fields: Mapping[str, Field], team: tuple[str, ...]) -> bool:
    """Whether the observations or the actions tell the agents apart only by their places."""
    keyed = {group for group, _ in owners_of(fields, team).values()}
    return any(_has_axis(own, team) for name, own in fields.items() if root_of(name) in {*GROUPS} - keyed)


def _mean_length(buffer: Buffer, name: str, axis: int, reporter: Reporter) -> float:
    if (lengths := lengths_name(name)) not in buffer.fields:
        return buffer.fields[name].shape[axis]
    total = sum(int(block[lengths].sum(dtype=np.int64)) for block in scan(buffer, [lengths], reporter))
    release(buffer)
    return total / (len(buffer) * buffer.fields[lengths].size)
