"""The wrappers, which decide which of an environment's steps are transitions."""

import os
import warnings
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from replaycli.card import card_value
from replaycli.errors import UsageError
from replaycli.gym.environment import autoreset_mode, environment_card, wrappers_of
from replaycli.gym.infos import infos_by_environment
from replaycli.gym.leaves import Leaves
from replaycli.gym.tapes import SingleTape, Tape, VectorTape
from replaycli.public import checks_arguments
from replaycli.schema import Array, Block
from replaycli.store import opening
from replaycli.store.live.buffer import LiveBuffer
from replaycli.store.live.create import create

FINAL_KEYS = ("final_obs", "final_info")
_PAST_THE_END = "step was called after an episode's end; such steps are not recorded until that environment is reset"
_OVERWRITTEN = (
    "an episode's final observation is the next one's first; if the environment reuses its array, same-step autoreset "
    "has overwritten it before it could be recorded, so return a copy or use another autoreset mode"
)


@checks_arguments
class Recorder:
    """Wraps a gymnasium environment or vector environment, and writes its transitions to `path`, which only grows.

    - The result is a `gymnasium.Wrapper` or a `VectorWrapper`, and returns just what `env` does.
    - An episode that `reset` or `close` cuts short ends in a timeout. So a running episode's newest step is written
      by the next call, and a kill loses that step, but no other.
    - `infos` become the fields `infos/KEY`. Those that can't be stored are named in a warning.
    - `card` adds to the environment's id, spec and spaces, or replaces them. `store_once` is as in `replaycli.create`.
    - If the file exists, `resume` appends to it, and `force` replaces it.
    """

    env: Any
    _tape: Tape

    def __new__(cls, env: Any = None, *arguments: Any, **options: Any) -> "Recorder":
        if cls is not Recorder:
            return object.__new__(cls)
        if not isinstance(env, gymnasium.Env | VectorEnv):
            raise UsageError(
                f"Recorder takes a gymnasium Env or VectorEnv, as gymnasium.make and make_vec give, not {env!r:.60}"
            )
        return object.__new__(VectorRecorder if isinstance(env, VectorEnv) else SingleRecorder)

    def __init__(
        self,
        env: Any,
        path: str | os.PathLike[str],
        *,
        infos: bool = True,
        card: Mapping[str, Any] | None = None,
        store_once: bool = False,
        resume: bool = False,
        force: bool = False,
    ) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self._prepare()
        if not isinstance(card := {} if card is None else card, Mapping):
            raise UsageError("card must be a dict, such as {'description': 'a random policy'}")
        own: dict[str, Any] = {"observation_space": self._observations.space, "action_space": self._actions.space}
        own |= {} if "env_spec" in card else environment_card(env)
        if resume and Path(path).exists():
            _check_same_environment(path, own, card)
        live = create(
            path,
            # Spelled out, since a file that is resumed would keep its own.
            capacity=None,
            partition_capacity=None,
            admit=None,
            fields=self._observations.fields | self._actions.fields | {"rewards": "float64"},
            card={**own, **card},
            store_once=store_once or ...,
            resume=resume,
            force=force,
        )
        self._keeps_infos, self._warned = infos, set[str]()
        self._state: Block | None = None
        """The observation that the next step starts from."""
        self._start(live)
        weakref.finalize(self, self._tape.close)

    @property
    def buffer(self) -> LiveBuffer:
        """The live buffer, to read, sample or `flush` while the recording goes on."""
        return self._tape.live

    def step(self, action: Any, /) -> Any:
        """Step the environment, and record the transition."""
        raise NotImplementedError

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        """Reset the environment. An episode that is under way ends in a timeout."""
        raise NotImplementedError

    def close(self, **options: Any) -> None:
        """Finish the file, and close the environment. If the file can't be finished, this can be called again."""
        self._state = None
        try:
            self._tape.close()
        finally:
            self.env.close(**options)

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(self) -> None:
        """Learn what is needed of the environment, or refuse it, before a file is made."""
        self._observations = Leaves("observations", self.env.observation_space, ())
        self._actions = Leaves("actions", self.env.action_space, ())

    def _start(self, live: LiveBuffer) -> None:
        raise NotImplementedError

    def _check_open(self) -> None:
        if self._tape.is_closed:
            raise UsageError(f"the recording {self.buffer.path} is closed; a new Recorder with resume=True adds to it")

    def _state_before_step(self) -> Block:
        if self._state is None:
            self._check_open()
            raise UsageError("the Recorder does not know the observation that this step starts from; call reset first")
        return self._state

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=3)


class SingleRecorder(Recorder, gymnasium.Wrapper[Any, Any, Any, Any]):  # type: ignore[misc]
    _tape: SingleTape

    def _start(self, live: LiveBuffer) -> None:
        self._tape, self._ended = SingleTape(live), False
        self._autoresets = any(isinstance(one, gymnasium.wrappers.Autoreset) for one in wrappers_of(self.env))

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override, unused-ignore]
        """Without the Recorder, so that making the environment again starts no recording."""
        return self.env.spec  # type: ignore[no-any-return, unused-ignore]

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        self._check_open()
        self._state = None
        self._tape.cut()
        result = self.env.reset(seed=seed, options=options)
        self._state, self._ended = self._observations.copied(result[0]), False
        return result

    def step(self, action: Any) -> Any:
        state, actions = self._state_before_step(), self._actions.copied(action)
        result = observation, reward, terminated, truncated, info = self.env.step(action)
        # If this step can't be recorded, the next must not start from the state before it.
        self._state = None
        after = self._observations.copied(observation)
        if not self._ended:
            row = {"rewards": _rewards(reward, ()).item(), "terminals": bool(terminated), "timeouts": bool(truncated)}
            infos = self._tape.infos.copied(info) if self._keeps_infos else {}
            self._tape.put(row | state | actions | _as_next(after) | infos)
            self._ended = bool(terminated or truncated)
        elif self._autoresets:
            self._ended = False
        else:
            self._warn_once(_PAST_THE_END)
        self._state = after
        self._tape.infos.warn()
        return result


class VectorRecorder(Recorder, VectorWrapper):  # type: ignore[misc, type-arg, unused-ignore]
    _tape: VectorTape

    def _prepare(self) -> None:
        space, rows = self.env.single_observation_space, (self.num_envs,)
        self._observations, self._final = Leaves("observations", space, rows), Leaves("observations", space, ())
        self._actions = Leaves("actions", self.env.single_action_space, rows)
        self._mode = autoreset_mode(self.env)

    def _start(self, live: LiveBuffer) -> None:
        self._tape, base = VectorTape(live, self.num_envs), self.env.unwrapped
        self._ended, self._reset_twice = np.zeros((2, self.num_envs), bool)
        self._reset_keys = set(FINAL_KEYS)
        self._obeys_masks = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        # Without shared memory, a worker whose episode has ended resets on the next step even after a reset by hand.
        is_piped = isinstance(base, AsyncVectorEnv) and not base.shared_memory
        self._forgets_resets = is_piped and self._mode is AutoresetMode.NEXT_STEP

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        self._check_open()
        # Read first, since gymnasium takes the mask out of the options.
        mask = (options or {}).get("reset_mask")
        result = observations, infos = self.env.reset(seed=seed, options=options)
        before, self._state = self._state, None
        state, fresh = self._observations.copied(observations), np.ones(self.num_envs, bool)
        if mask is not None and before is not None:
            fresh = np.array(mask, bool)
            if not self._obeys_masks:
                # A class of its own may ignore the mask, as CartPole's does.
                fresh |= [not _same(state, before, env) for env in range(self.num_envs)]
            for name, values in state.items():
                values[~fresh] = before[name][~fresh]
        self._tape.cut(fresh)
        self._reset_twice |= self._ended & fresh & self._forgets_resets
        self._reset_keys.update(*infos_by_environment(infos, self.num_envs))
        self._state, self._ended = state, self._ended & ~fresh
        return result

    def step(self, actions: Any) -> Any:
        state, taken = self._state_before_step(), self._actions.copied(actions)
        result = observations, rewards, terminated, truncated, infos = self.env.step(actions)
        self._state = None
        step = state | taken | {"rewards": _rewards(rewards, (self.num_envs,))}
        step |= {"terminals": np.array(terminated, bool), "timeouts": np.array(truncated, bool)}
        after = following = self._observations.copied(observations)
        ends, real = step["terminals"] | step["timeouts"], ~self._ended
        if self._forgets_resets:
            real &= ~self._reset_twice | ends | (step["rewards"] != 0)
            self._reset_twice[:] = False
        has_finals = self._mode is AutoresetMode.SAME_STEP and ends.any()
        each = infos_by_environment(infos, self.num_envs) if has_finals or (infos and self._keeps_infos) else []
        if has_finals:
            after = {name: values.copy() for name, values in following.items()}
            for env in np.flatnonzero(ends).tolist():
                self._take_final(each, env, after)
                if _same(after, following, env) and not _same(after, state, env) and _has_floats(after):
                    self._warn_once(_OVERWRITTEN)
            # Atari's vector class has no mask for it.
            each = [{key: value for key, value in one.items() if key != "final_obs"} for one in each]
        kept = {env: self._tape.infos.copied(one) for env, one in enumerate(each) if self._keeps_infos and real[env]}
        self._tape.put(step | _as_next(after), kept, real)
        if self._mode is AutoresetMode.NEXT_STEP:
            self._ended = ends
        elif self._mode is AutoresetMode.DISABLED:
            self._ended = self._ended | ends
            if not real.all():
                self._warn_once(_PAST_THE_END)
        self._state = following
        self._tape.infos.warn()
        return result

    def _take_final(self, infos: list[dict[Any, Any]], env: int, after: Block) -> None:
        """With same-step autoreset, put the ended episode's observation and info in place of the new one's."""
        info = infos[env]
        if info.get("final_obs") is None:
            raise UsageError(
                f"environment {env} has ended with same-step autoreset, but its info has no final_obs, so this step "
                "was not recorded; put the Recorder inside the wrapper that drops it, or correct the autoreset_mode"
            )
        for name, value in self._final.copied(info["final_obs"]).items():
            after[name][env] = value[()]
        # Beside the reset's keys, a vector wrapper may have put some of this step, such as the episode's statistics.
        wrapped = self.env is not self.env.unwrapped
        added = {key: value for key, value in info.items() if wrapped and key not in self._reset_keys}
        infos[env] = added | dict(info.get("final_info") or {})


def _check_same_environment(path: str | os.PathLike[str], own: Mapping[str, Any], card: Mapping[str, Any]) -> None:
    """The card that is written describes the earlier rows too."""
    with opening.open(path) as earlier:
        stored = earlier.card
    if "env_id" in card:
        return
    for key in ("env_id", "env_spec", "observation_space", "action_space"):
        if key not in card and stored.get(key) and own.get(key) and stored[key] != card_value(key, own[key]):
            what = f"{stored[key]}, not of {own[key]}" if key == "env_id" else f"an environment with another {key}"
            raise UsageError(
                f"{path} is a recording of {what}; choose another path, or say what the whole is with "
                f"card={{'{key}': ...}}"
            )


def _rewards(given: Any, rows: tuple[int, ...]) -> Array:
    try:
        return np.array(given, np.float64).reshape(rows)
    except (TypeError, ValueError):
        raise UsageError(
            f"a Recorder takes one number as a reward, not {given!r:.60}; for rewards in parts, use replaycli.create"
        ) from None


def _as_next(state: Block) -> Block:
    return {f"next_{name}": values for name, values in state.items()}


def _same(one: Block, other: Block, env: int) -> bool:
    return all(np.array_equal(values[env], other[name][env]) for name, values in one.items())


def _has_floats(state: Block) -> bool:
    """Discrete states meet by chance."""
    return any(values.dtype.kind == "f" for values in state.values())
