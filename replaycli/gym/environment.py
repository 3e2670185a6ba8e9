"""What a recording needs to know of an environment: its wrappers, how it resets, and what goes on the card."""

import warnings
from collections.abc import Iterator
from contextlib import closing
from dataclasses import fields, replace
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from replaycli.card import card_value
from replaycli.errors import UsageError
from replaycli.reporting import listed

# What `make_vec` adds to a spec's kwargs.
VECTOR_KWARGS = ("num_envs", "vectorization_mode", "vector_kwargs", "max_episode_steps")
# Vector wrappers that change no transition, so that a single environment needs none in their place.
ONLOOKERS = ("RecordEpisodeStatistics", "DictInfoToList", "RecordVideo", "HumanRendering", "VectorRecorder")


class _NoSpecError(Exception):
    """No spec makes this environment. The message is a clause that says why."""


def wrappers_of(env: Any) -> Iterator[Any]:
    """From the outermost in."""
    while isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield env
        env = env.env


def autoreset_mode(envs: Any) -> AutoresetMode:
    # In some releases, vector environments of one class share their metadata.
    mode = getattr(envs.unwrapped, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise UsageError(
            f"{envs} does not say when it resets, so a reset could be taken for a transition; set "
            "envs.metadata['autoreset_mode'] to a member of gymnasium.vector.AutoresetMode"
        ) from None


def environment_card(env: Any) -> dict[str, Any]:
    """The id, spec and frame rate of one environment, as far as they are known. It warns if they can't remake it."""
    fps = env.metadata.get("render_fps")
    card: dict[str, Any] = {"fps": fps} if isinstance(fps, int | float) and 0 < fps < float("inf") else {}
    try:
        spec = _vector_spec(env) if isinstance(env, VectorEnv) else _as_json(env.spec)
    except _NoSpecError as error:
        # The id alone would recover the registered environment, which is another.
        warnings.warn(f"the card names no environment, since {error}; card={{'env_spec': ...}} gives one", stacklevel=4)
        return card
    if spec is None:
        return card
    if lost := [one["name"] for one in spec["additional_wrappers"] if one["kwargs"] is None]:
        warnings.warn(
            f"a spec can't hold {listed(lost)}, so Minari's recover_environment will refuse to make this environment; "
            "the rows are not affected, and card={'env_spec': ...} gives another spec",
            stacklevel=4,
        )
    return card | {"env_id": spec["id"], "env_spec": spec}


def _vector_spec(envs: Any) -> dict[str, Any] | None:
    base = envs.unwrapped
    if isinstance(base, SyncVectorEnv):
        specs = [_as_json(one.spec) for one in base.envs]
    elif isinstance(base, AsyncVectorEnv) and (base.spec is None or "wrappers" in base.spec.kwargs):
        specs = _specs_of_workers(base)
    else:
        specs = [_as_json(base.spec and _single_spec(base))]
    if any(one != specs[0] for one in specs):
        raise _NoSpecError("its environments differ")
    if spec := specs[0]:
        outer = [type(one) for one in wrappers_of(envs) if type(one).__name__ not in ONLOOKERS]
        spec["additional_wrappers"] += [_wrapper(kind.__name__, _path_of(kind), None) for kind in reversed(outer)]
    return spec


def _specs_of_workers(base: Any) -> list[dict[str, Any] | None]:
    """A worker dies of a spec that it can't pickle, as one with a lambda, so a copy made here is asked first."""
    try:
        copy = base.env_fns[0]()
    except Exception as error:
        raise _NoSpecError(f"one more copy, to read its spec from, could not be made ({error})") from error
    with closing(copy):
        spec = _as_json(copy.spec)
    if spec is None or any(one["kwargs"] is None for one in spec["additional_wrappers"]):
        return [spec]
    return [_as_json(one) for one in base.get_attr("spec")]


def _single_spec(base: Any) -> EnvSpec:
    """From the spec that `make_vec` leaves on a vector environment."""
    given = base.spec.kwargs
    kwargs = {key: value for key, value in given.items() if key not in VECTOR_KWARGS}
    limit = given.get("max_episode_steps", base.spec.max_episode_steps)
    spec: EnvSpec = replace(base.spec, kwargs=kwargs, max_episode_steps=None if limit == -1 else limit)
    if not isinstance(base, AsyncVectorEnv):
        # A class of its own may take other arguments than the single one, or preprocess as Atari's does.
        try:
            single = gymnasium.make(spec)
        except Exception as error:
            raise _NoSpecError(f"a single {spec.id} can't be made with its arguments ({error})") from error
        with closing(single):
            if single.observation_space != base.single_observation_space:
                raise _NoSpecError(f"a single {spec.id} has other observations")
    return spec


def _as_json(spec: EnvSpec | None) -> dict[str, Any] | None:
    """As `EnvSpec.to_json`, which takes neither a class as the entry point, nor arrays, nor a wrapper's function."""
    if spec is None:
        return None
    entries = {one.name: getattr(spec, one.name) for one in fields(spec) if one.init}
    entries |= {key: _path_of(entries[key]) for key in ("entry_point", "vector_entry_point")}
    entries["additional_wrappers"] = [_wrapper(w.name, w.entry_point, w.kwargs) for w in spec.additional_wrappers]
    if not entries["entry_point"]:
        raise _NoSpecError(f"the entry point of {spec.id} can't be imported")
    try:
        return dict(card_value("env_spec", entries))
    except ValueError:
        raise _NoSpecError(f"JSON can't hold the arguments of {spec.id}") from None


def _wrapper(name: str, entry_point: str | None, kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """With None for `kwargs`, gymnasium refuses to make it, where leaving it out would make another environment."""
    try:
        kwargs = card_value("kwargs", kwargs)
    except ValueError:
        kwargs = None
    return {"name": name, "entry_point": entry_point, "kwargs": kwargs}


def _path_of(maker: Any) -> str | None:
    if maker is None or isinstance(maker, str):
        return maker
    name = getattr(maker, "__qualname__", "")
    return f"{maker.__module__}:{name}" if name.isidentifier() else None
