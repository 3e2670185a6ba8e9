"""`ReplayBuffer`: a live buffer behind Stable-Baselines3's interface. This is the only module that needs it."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.arguments import checked_count
from replaycli.episodes.succession import ended
from replaycli.errors import OutputError, UsageError
from replaycli.public import checks_arguments
from replaycli.sampling.uniform import UniformSampler
from replaycli.sampling.windows import NStep, Steps
from replaycli.schema import FLAG, Array, Block, Field, members
from replaycli.spaces import bounds_of, misfit, parse_space, space_text
from replaycli.store import opening
from replaycli.store.buffer import Buffer
from replaycli.store.joins import NORMALIZATION
from replaycli.store.live.buffer import LiveBuffer, cut_episodes, finished_bytes, loaded_into_memory
from replaycli.store.live.create import create
from replaycli.store.live.fields import BY_POSITION
from replaycli.store.paths import Sources

try:
    from stable_baselines3.common import buffers
except ModuleNotFoundError as error:
    if error.name not in ("stable_baselines3", "stable_baselines3.common"):
        raise
    raise ModuleNotFoundError(
        'replaycli.sb3 needs Stable-Baselines3: pip install "replaycli[sb3]"', name="stable_baselines3"
    ) from None

import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape, is_image_space
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device

__all__ = ["ReplayBuffer"]

FLOAT32, CPU = np.dtype(np.float32), torch.device("cpu")
STATE_THE_SPACE = "say so with `replaycli set --meta action_space=SPACE`"


@checks_arguments
class ReplayBuffer(buffers.ReplayBuffer):  # type: ignore[misc]
    """Give this to DQN, SAC or TD3 as `replay_buffer_class`, and the options after `*` as `replay_buffer_kwargs`.

    - `path` is the live file; without one, the rows are in memory. `resume` carries on with a file that exists.
    - `dataset` is what `replaycli.open` takes. Its transitions are copied into a new buffer, and it is never changed.
    - `store_once` keeps each frame of stacked or repeated images once.
    - `n_steps` and `gamma` give n-step returns.

    `live` has the rows, with the environment's own actions. Only batches have them scaled to [-1, 1]. A pickle holds
    the rows too, and loads into memory.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        path: str | os.PathLike[str] | None = None,
        resume: bool = False,
        dataset: Buffer | Sources | None = None,
        store_once: bool = False,
        n_steps: int = 1,
        gamma: float | None = None,
    ) -> None:
        if optimize_memory_usage:
            raise UsageError("in place of optimize_memory_usage, pass replay_buffer_kwargs={'store_once': True}")
        if resume and path is None:
            raise UsageError("resume carries on with a file, so replay_buffer_kwargs needs its path too")
        self._window = None
        if checked_count(n_steps, "n_steps", least=1) > 1:
            if "discounts" not in ReplayBufferSamples._fields:
                raise UsageError("n_steps needs Stable-Baselines3 2.7 or later, whose algorithms take the discounts")
            if gamma is None:
                raise UsageError("n_steps needs the model's gamma too, as in {'n_steps': 3, 'gamma': 0.99}")
            self._window = NStep(n_steps, gamma)
        # The base class would allocate arrays of its own.
        self.buffer_size, self.n_envs = max(int(buffer_size) // n_envs, 1), n_envs
        self.observation_space, self.obs_shape = observation_space, get_obs_shape(observation_space)
        self.action_space, self.action_dim = action_space, get_action_dim(action_space)
        self.device, self.optimize_memory_usage = get_device(device), False
        self.handle_timeout_termination = handle_timeout_termination
        self._path = None if path is None else Path(path).absolute()
        self._resume, self._dataset, self._store_once = resume, dataset, store_once
        self._last_states: list[bytes] = []
        self._last_ends: list[bool] = []

    @cached_property
    def live(self) -> LiveBuffer:
        """The rows. It is made on first use, so that loading a model only to run it touches no file."""
        if self._path is not None and self._path.exists():
            if not self._resume:
                raise OutputError(
                    f"{self._path} already exists; add resume=True to replay_buffer_kwargs to carry on with it, or "
                    "give another path; a model's `load` takes replay_buffer_kwargs too"
                )
            with opening.open(self._path) as found:
                _check_fit(found, self._spaces)
                rewards = found.fields["rewards"]
            return self._create(self._fields | {"rewards": rewards}, resume=True)
        if self._dataset is None:
            return self._create(self._fields)
        with opening.open(self._dataset) as dataset:
            return self._filled(dataset)

    @property
    def pos(self) -> int:
        """`size()` until it is full, and then 0: the rows have no fixed places."""
        return self.size() % self.buffer_size

    @property
    def full(self) -> bool:
        return self.size() == self.buffer_size

    def size(self) -> int:
        """The rows for each environment, as Stable-Baselines3 counts them. `len(live)` counts all."""
        return len(self.live) // self.n_envs

    def reset(self) -> None:
        """Evict every row, the dataset's too."""
        self.live.clear()

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]) -> None:
        """One step of each environment, with actions as the algorithm has scaled them."""
        live, terminals = self.live, np.asarray(done, bool).ravel()
        count, ends, actions = len(terminals), terminals.tolist(), np.asarray(action)
        if actions.shape != (shape := (count, *self._fields["actions"].shape)):
            actions = actions.reshape(shape)
        if self._bounds:
            low, span = self._bounds
            # The policy's own arithmetic, which gives exactly what the environment got.
            actions = low + 0.5 * (actions + 1.0) * span
        timeouts = terminals
        if True in ends:
            limits = [end and info.get("TimeLimit.truncated") for end, info in zip(ends, infos, strict=True)]
            timeouts = np.array(limits, bool)
            terminals = terminals ^ timeouts
        rewards = np.asarray(reward, FLOAT32).ravel()
        rows = {"actions": actions, "rewards": rewards, "terminals": terminals, "timeouts": timeouts}
        starts, finals = [], []
        for key, name, next_name, dtype, is_scalar in self._state_fields:
            before = np.asarray(obs if key is None else obs[key], dtype)
            after = np.asarray(next_obs if key is None else next_obs[key], dtype)
            rows[name], rows[next_name] = (before.ravel(), after.ravel()) if is_scalar else (before, after)
            starts.append(before.tobytes())
            finals.append(after.tobytes())
        if starts != self._last_states and not self._follows(starts):
            cut_episodes(live, None if count == 1 else np.arange(count))
        if count == 1:
            live.add(**{name: values[0] for name, values in rows.items()})
        else:
            live.add_step(autoreset="same_step", **rows)
        self._last_states, self._last_ends = finals, ends

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """A uniform batch as the algorithms take it. `env` is a `VecNormalize`."""
        batch = self._draw(batch_size, env)
        actions = batch["actions"]
        if self._bounds:
            low, span = self._bounds
            actions = 2.0 * ((actions - low) / span) - 1.0
        actions = actions.astype(FLOAT32, copy=False) if actions.dtype.kind == "f" else actions
        dones = batch["terminals"] if self.handle_timeout_termination else ended(batch)
        tensors = {
            "observations": self._state_tensors(batch, "observations", env),
            "actions": self._tensor(actions.reshape(batch_size, -1)),
            "next_observations": self._state_tensors(batch, "next_observations", env),
            "dones": self._tensor(dones.astype(FLOAT32)[:, None]),
            "rewards": self._tensor(batch["rewards"].astype(FLOAT32, copy=False)[:, None]),
        }
        if self._window:
            tensors["discounts"] = self._tensor(batch["discounts"].astype(FLOAT32, copy=False)[:, None])
        return (DictReplayBufferSamples if isinstance(self.obs_shape, dict) else ReplayBufferSamples)(**tensors)

    def __getstate__(self) -> dict[str, Any]:
        rows = finished_bytes(self.live)
        options = {"store_once": self._store_once, "handle_timeout_termination": self.handle_timeout_termination}
        options |= {"n_steps": self._window.n, "gamma": self._window.gamma} if self._window else {}  # type: ignore[dict-item]
        sizes = self.buffer_size * self.n_envs, self.observation_space, self.action_space, self.device, self.n_envs
        return {"arguments": sizes, "options": options, "rows": rows, "path": self._path and str(self._path)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        ReplayBuffer.__init__(self, *state["arguments"], **state["options"])
        self.live = loaded_into_memory(state["rows"])
        if state["path"]:
            warnings.warn(
                f"a loaded replay buffer is in memory, so new rows won't go to {state['path']}; to carry on with that "
                "file, use resume=True in replay_buffer_kwargs in place of load_replay_buffer",
                stacklevel=2,
            )

    @cached_property
    def _spaces(self) -> dict[str, Any]:
        return {"observations": self.observation_space, "actions": self.action_space}

    @cached_property
    def _parts(self) -> dict[str, Any]:
        """The space of each field of the observations."""
        space = self.observation_space
        if isinstance(space, spaces.Dict):
            return {f"observations/{key}": part for key, part in space.spaces.items()}
        return {"observations": space}

    @cached_property
    def _fields(self) -> dict[str, Field]:
        parts = {prefix + name: part for prefix in ("", "next_") for name, part in self._parts.items()}
        fields = {name: Field(one.dtype, one.shape) for name, one in (parts | {"actions": self.action_space}).items()}
        return fields | {"rewards": Field(FLOAT32), "terminals": FLAG, "timeouts": FLAG}

    @cached_property
    def _state_fields(self) -> list[tuple[str | None, str, str, np.dtype[Any], bool]]:
        """For each part of the observations: its key if any, its two fields, its dtype, and whether it is a scalar."""
        keys = list(self.obs_shape) if isinstance(self.obs_shape, dict) else [None]
        return [
            (key, name, f"next_{name}", part.dtype, not part.shape)
            for key, (name, part) in zip(keys, self._parts.items(), strict=True)
        ]

    @cached_property
    def _bounds(self) -> tuple[Array, Array] | None:
        """The lowest action and the span, if the algorithms' actions differ from the environment's."""
        space = self.action_space
        if not isinstance(space, spaces.Box) or not space.is_bounded():
            return None
        return None if (space.low == -1).all() and (space.high == 1).all() else (space.low, space.high - space.low)

    @cached_property
    def _sampler(self) -> UniformSampler:
        # The model's `seed` has gone to numpy's global generator.
        seed = int(np.random.randint(1 << 31))  # noqa: NPY002
        return UniformSampler(self.live, seed=seed, fields=BY_POSITION, window=self._window)

    @cached_property
    def _reward_sampler(self) -> UniformSampler:
        """Its windows are those of `_sampler`, unsummed. Asking for next observations makes them end alike."""
        assert self._window is not None
        return UniformSampler(
            self.live, fields=["rewards", "next_observations"], window=Steps(self._window.n, pad=True)
        )

    def _draw(self, size: int, env: Any) -> Block:
        """A batch with normalized rewards. `VecNormalize` clips each step's, so their sum can't stand in for them."""
        if env is None or not env.norm_reward:
            return self._sampler.sample(size)
        if self._window is None:
            batch = self._sampler.sample(size)
            return batch | {"rewards": env.normalize_reward(batch["rewards"]).astype(FLOAT32)}
        self._reward_sampler.load_state_dict(self._sampler.state_dict())
        rewards = env.normalize_reward(self._reward_sampler.sample(size)["rewards"])
        sums = rewards @ self._window.gamma ** np.arange(self._window.n)
        return self._sampler.sample(size) | {"rewards": sums.astype(FLOAT32)}

    def _follows(self, states: list[bytes]) -> bool:
        """Whether the episodes under way go on from these states. `learn` resets without telling the buffer."""
        if not (count := len(self._last_ends)):
            return False
        for now, last in zip(states, self._last_states, strict=True):
            size = len(last) // count
            for number, has_ended in enumerate(self._last_ends):
                own = slice(number * size, (number + 1) * size)
                if not has_ended and now[own] != last[own]:
                    return False
        return True

    def _state_tensors(self, batch: Block, name: str, env: Any) -> Any:
        if not isinstance(shapes := self.obs_shape, dict):
            return self._tensor(self._normalize_obs(batch[name].reshape(-1, *shapes), env))
        parts: Any = {key: batch[f"{name}/{key}"].reshape(-1, *shape) for key, shape in shapes.items()}
        return {key: self._tensor(part) for key, part in self._normalize_obs(parts, env).items()}

    def _tensor(self, values: Any) -> Any:
        tensor = torch.from_numpy(np.ascontiguousarray(values))
        return tensor if self.device == CPU else tensor.to(self.device)

    def _create(self, fields: Mapping[str, Field], card: Mapping[str, Any] = {}, *, resume: bool = False) -> LiveBuffer:
        card = {**card, "observation_space": self.observation_space, "action_space": self.action_space}
        store_once = self._store_once or (... if resume else False)
        capacity = self.buffer_size * self.n_envs
        return create(self._path, capacity, fields=fields, card=card, store_once=store_once, resume=resume)

    def _filled(self, source: Buffer) -> LiveBuffer:
        """A new buffer with the source's transitions."""
        turned = {name for name, part in self._parts.items() if _has_channels_last(source.fields.get(name), part)}
        _check_fit(source, self._spaces, turned)
        if len(source) > (capacity := self.buffer_size * self.n_envs):
            raise UsageError(
                f"{source.path} has {len(source):,} rows, so a buffer_size of {capacity:,} would lose some; raise it, "
                "or choose rows with `replaycli subsample`"
            )
        fields = self._fields | {name: source.fields[name] for name in members("next_known", source.fields)}
        live = self._create(fields, {key: source.card.get(key) for key in ("env_id", "env_spec")})
        try:
            for block in source.blocks([*fields, "episode_ids", "episode_steps"]):
                for name, field in fields.items():
                    rows = np.moveaxis(block[name], -1, 1) if name.removeprefix("next_") in turned else block[name]
                    block[name] = rows.reshape(-1, *field.shape)
                live.extend(**block)
        except BaseException:
            # Resuming would take a part of the dataset for the whole.
            live.suspend()
            if self._path is not None:
                self._path.unlink(missing_ok=True)
            raise
        return live


def _has_channels_last(field: Field | None, space: Any) -> bool:
    """Whether these are the environment's images, which Stable-Baselines3 has turned to have their channels first."""
    if field is None or not is_image_space(space):
        return False
    return bool(field.shape != space.shape and field.shape == (*space.shape[1:], space.shape[0]))


def _check_fit(source: Buffer, wanted: Mapping[str, Any], turned: Iterable[str] = ()) -> None:
    """Refuse rows that would not mean what the environment's do."""
    path, metadata = source.path, source.metadata
    if "rewards" not in source.fields:
        raise UsageError(f"{path} has no rewards; `replaycli set` can compute them")
    if any(members(f"{NORMALIZATION}/{name}", metadata.values) for name in BY_POSITION):
        raise UsageError(f"{path} is normalized, and the rows that follow are not; give the file that it was made from")
    fields = dict(source.fields)
    fields |= {name: replace(fields[name], shape=(fields[name].shape[2], *fields[name].shape[:2])) for name in turned}
    actions = parse_space(wanted["actions"])
    for name, space in wanted.items():
        # Environments often leave the bounds of their own observations.
        values = (lambda one: (block[one] for block in source.blocks([one]))) if name == "actions" else None
        if why := misfit(parse_space(space), name, fields, values):
            raise UsageError(
                f"{path} does not fit the environment's {name}, {space_text(space)}, since {why}; "
                "`replaycli set` can change or clip a field"
            )
    if _was_left_scaled(metadata.history):
        raise UsageError(
            f"{path} has actions as Stable-Baselines3 stored them, scaled to [-1, 1]; convert it again with "
            f"--unscale-actions, or if they are the environment's own, {STATE_THE_SPACE}"
        )
    stated = source.card.get("action_space")
    if stated is None and fields["actions"].labels is not None:
        raise UsageError(f"the actions of {path} are text; if their codes are the environment's, {STATE_THE_SPACE}")
    if stated is not None and not _same_bounds(parse_space(stated), actions):
        raise UsageError(
            f"the actions of {path} are of {space_text(stated)}, and the environment's of {space_text(actions)}; "
            "wrap the environment to match, or change the actions and the card with `replaycli set`"
        )


def _was_left_scaled(history: Sequence[Mapping[str, Any]]) -> bool:
    """The card can't tell, since a merge takes the action space from any input that has one."""
    for step in reversed(history):
        if any(entry.startswith("action_space=") for entry in step.get("options", {}).get("meta") or ()):
            return False
        if any(fact.get("kind") == "scaled" for fact in step.get("facts", ())):
            return True
    return False


def _same_bounds(space: Any, other: Any) -> bool:
    if "subspaces" in space or space["type"] == "Text":
        return False
    ours, theirs = ([np.ravel(bound) for bound in bounds_of(one)] for one in (space, other))
    return all(np.allclose(mine, its) for mine, its in zip(ours, theirs, strict=True))
